"""Which kept home a launch means, and what the launcher puts into a home."""

import hashlib
import re
from collections.abc import Callable, Mapping

from agent_run._policy import paths
from agent_run._policy.facts import Facts
from agent_run._policy.mount_tree import FROM_HOST, Mount, MountTree
from agent_run._policy.policy import PROJECT, Home, Policy
from agent_run._policy.startup import fill
from agent_run._policy.values import parse_text
from agent_run._text import quoted
from agent_run.errors import PolicyError

MAX_NAME_LENGTH = 64
GRANTED = "allowed"  # why a link is made, unless it is for a toolchain


def parse_home(value: object, what: str) -> str:
    """Case does not matter in a name."""
    name = parse_text(value, what).strip().lower()
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name) > MAX_NAME_LENGTH:
        raise PolicyError(
            f"{what}: {quoted(name)} will not do. Write throwaway, project, or a name of up to "
            f"{MAX_NAME_LENGTH} letters, digits, dots, dashes and underscores. It is not a path"
        )
    return name


def key_of(home: Home) -> str:
    """The name of its directory. No label holds a NUL, so two homes never have the same text."""
    text = "\0".join(part or "" for part in (home.name, home.tenant, home.workspace, home.agent))
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:20]


def label_of(home: Home) -> str:
    """What a person calls it. No two homes have the same, as a name holds neither `:` nor `/`."""
    name = f"{PROJECT}:{key_of(home)[:8]}" if home.name == PROJECT else home.name
    return f"{home.tenant}/{name}" if home.tenant else name


def named(text: str, known: Mapping[str, Home | None], cwd: Callable[[], str]) -> str:
    """The label of the one home that a person means. Without its tenant, a name must be unique.

    Only `project` needs the current directory, which may have been deleted along with the project.
    """
    tenant, slash, name = text.strip().rpartition("/")
    name = name.lower()
    if (label := tenant + slash + name) in known:
        return label

    def is_meant(home: Home) -> bool:
        if home.name != name or (slash and home.tenant != tenant):
            return False
        return not home.workspace or paths.within(cwd(), home.workspace)

    meant = [label for label, home in known.items() if home and is_meant(home)]
    if len(meant) > 1:
        raise PolicyError(f"{quoted(text)} could mean {' or '.join(sorted(meant))}. Give one of those")
    if not meant:
        raise PolicyError(f"there is no kept home {quoted(text)}. To see their names: agent-ctl homes")
    return meant[0]


def first_files(policy: Policy, home: str, cwd: str) -> list[Mount]:
    values = {"HOME": home, "PWD": cwd}
    return [Mount(name, "file", "from the profile", fill(text, values)) for name, text in policy.home_files]


def links_to_allowed(view: MountTree, facts: Facts) -> list[Mount]:
    """So that `~/.rustup`, or a granted `~/data`, leads where it would in a throwaway home."""
    if not facts.homes:
        return []
    real = facts.homes[0]
    allowed = {mount.path for mount in view.beneath(real) if mount.kind in (*FROM_HOST, "socket")}
    links = []
    for path in sorted(allowed):
        if allowed.isdisjoint(paths.ancestors(path)):
            why = "a toolchain" if path in facts.toolchains else GRANTED
            links.append(Mount(paths.relative(path, real), "link", why, path))
    return links


def in_the_way(link: Mount) -> str:
    return (
        f"in this run ~/{link.path} is not your {link.content}, as the kept home has something else there. "
        "Use the full path, or move that aside in the run"
    )
