"""The text of the files in /etc that must differ in a run, for programs to find what they expect."""

from msgspec import Struct

REPLACED = "the run's version of a system file"
_LOOPBACK_ADDRESSES = ("127.", "::1")


class Identity(Struct, frozen=True):
    """The caller, as the host's account database has it."""

    uid: int
    gid: int
    name: str
    group: str
    full_name: str = ""
    shell: str = "/bin/sh"


class SystemFiles(Struct, frozen=True):
    """What the host has. Each file is a pair of its real path and its text."""

    who: Identity
    hostname: str
    passwd: tuple[str, str]
    group: tuple[str, str]
    hosts: tuple[str, str]
    ssh_includes: tuple[tuple[str, str], ...] = ()
    has_message_queues: bool = False  # the POSIX kind, which a kernel can be built without


def replacements(files: SystemFiles, home: str, *, has_network: bool) -> dict[str, str]:
    """The run's own text, by the path of the host's file that it covers.

    ssh wants each file that its configuration includes to belong to root or to the user. In a user
    namespace root's files belong to nobody, so the run gets copies.
    """
    (passwd, accounts), (group, groups), (hosts, names) = files.passwd, files.group, files.hosts
    texts = {
        passwd: accounts and passwd_text(accounts, files.who, home),
        group: groups and group_text(groups, files.who),
        hosts: None if has_network else hosts_text(names, files.hostname),
    }
    return {path: text for path, text in texts.items() if path and text} | dict(files.ssh_includes)


def passwd_text(hosts_own: str, who: Identity, home: str) -> str | None:
    """None if the host's file will do.

    A run cannot ask a directory service such as LDAP. Also, ssh and Java look here for the home.
    """
    lines = hosts_own.splitlines()
    own = _first_with_id(lines, who.uid)
    if (own and own[5:6] == [home]) or ":" in home or "\n" in home:
        return None
    entry = ":".join((who.name, "x", str(who.uid), str(who.gid), who.full_name, home, who.shell))
    others = [line for line in lines if line.partition(":")[0] != who.name]
    return _joined([entry, *others])


def group_text(hosts_own: str, who: Identity) -> str | None:
    """None if the host's file names the caller's group."""
    lines = hosts_own.splitlines()
    return None if _first_with_id(lines, who.gid) else _joined([f"{who.group}:x:{who.gid}:", *lines])


def hosts_text(hosts_own: str, hostname: str) -> str | None:
    """For a run that has only a loopback, and no DNS. None if the host's file leads both names there."""
    lines = hosts_own.splitlines()
    rows = [line.partition("#")[0].lower().split() for line in lines]
    wrong = []
    for name in dict.fromkeys(("localhost", hostname.lower())):
        addresses = [row[0] for row in rows if name in row[1:]]
        if not addresses or not all(address.startswith(_LOOPBACK_ADDRESSES) for address in addresses):
            wrong.append(name)
    if not wrong:
        return None
    kept = []
    for line, row in zip(lines, rows, strict=True):
        if set(wrong).isdisjoint(row[1:]):
            kept.append(line)
        else:  # its other names, such as the fully qualified one, move to the loopback too
            kept.append(" ".join(["127.0.0.1", *row[1:]]))
    listed = {name for row in rows for name in row[1:]}
    return _joined([*kept, *(f"127.0.0.1 {name}" for name in wrong if name not in listed)])


def _first_with_id(lines: list[str], number: int) -> list[str] | None:
    rows = (line.split(":") for line in lines if not line.startswith("#"))
    return next((row for row in rows if row[2:3] == [str(number)]), None)


def _joined(lines: list[str]) -> str:
    return "".join(line + "\n" for line in lines)
