"""What init and a command's process say to the supervisor. No command can write to those channels."""

from agent_run._sandbox.posix import wire
from agent_run._text import quoted
from agent_run.errors import Error

# What follows each word: `n` is a number, `w` a word, and `*` any text. Other words take any text.
_FIELDS = {
    "exited": "nn", "watched": "n", "swept": "n", "suspended": "n", "done": "nn", "cannot": "wn",
    "denied": "wn*",
}  # fmt: skip
_WITH_A_DESCRIPTOR = ("terminal", "watched")


def receive(channel: wire.Channel) -> tuple[str, str, list[int]]:
    """As `Channel.receive`, for a message that has all that its word calls for."""
    word, detail, descriptors = channel.receive()
    if word in _WITH_A_DESCRIPTOR and not descriptors:  # the kernel drops one for which there is no room
        raise Error(f"the run's {word} descriptor did not arrive. Raise the limit on open files: ulimit -n")
    if word in _FIELDS and not _fits(detail, _FIELDS[word]):
        with wire.closing(descriptors):
            raise Error(
                f"the run's own process said {quoted(f'{word} {detail}')}, which is not understood. "
                "If agent-run has just been upgraded, launch it again"
            )
    return word, detail, descriptors


def _fits(detail: str, kinds: str) -> bool:
    fields = detail.split(" ", len(kinds) - 1)
    return len(fields) == len(kinds) and all(map(_is_of_kind, fields, kinds))


def _is_of_kind(field: str, kind: str) -> bool:
    if kind == "n":
        return field.isascii() and field.removeprefix("-").isdigit()
    return kind == "*" or field.isidentifier()
