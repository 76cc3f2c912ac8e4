"""Finding other accounts' supervisors takes /proc. Here each supervisor reads the machine's switch itself."""

from collections.abc import Container

from msgspec import Struct

SEES_EVERY_ACCOUNT = False
LOADED_TO_KILL: tuple[str, ...] = ()


class Owner(Struct, frozen=True):
    uid: int


def is_in_container(pid: int) -> bool:
    return False


def owner_outside_runs(pid: int) -> Owner | None:
    return None


def name_of_descriptor(pid: int, number: str) -> str:
    return ""


def is_out_of_reach(pid: int) -> bool:
    return False


def files_open_in(programs: tuple[str, ...], *, but: Container[int]) -> list[tuple[int, str]]:
    return []


def become(owner: Owner, *, keep: int) -> None:
    raise PermissionError("no process can be found to act for")
