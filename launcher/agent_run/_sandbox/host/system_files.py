"""Reads the host's files of which a run with its own root may get another version."""

import grp
import os
import pwd

from agent_run._policy import paths
from agent_run._policy.system_files import Identity, SystemFiles
from agent_run._sandbox.host.files import entries, read_text, trace

_SSH_DIRECTORY = "/etc/ssh"
_MAX_SSH_INCLUDES = 64


def read_system_files() -> SystemFiles:
    return SystemFiles(
        who=_identity(),
        hostname=os.uname().nodename,
        passwd=_read("/etc/passwd"),
        group=_read("/etc/group"),
        hosts=_read("/etc/hosts"),
        # Root's runs keep every owner as it is.
        ssh_includes=_ssh_includes() if os.geteuid() else (),
        has_message_queues=os.access("/proc/sys/fs/mqueue", os.F_OK),
    )


def _read(path: str) -> tuple[str, str]:
    """Both are empty if there is no such file to cover."""
    real = trace(path)[0]
    return (real, read_text(real)) if os.path.isfile(real) else ("", "")


def _identity() -> Identity:
    """An account with no entry anywhere, as under `docker run --user`, is named after its id."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        group = grp.getgrgid(gid).gr_name
    except KeyError:
        group = f"group{gid}"
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return Identity(uid, gid, f"user{uid}", group)
    return Identity(uid, gid, entry.pw_name, group, entry.pw_gecos.replace(":", " "), entry.pw_shell)


def _ssh_includes() -> tuple[tuple[str, str], ...]:
    found: dict[str, str] = {}
    pending = [read_text(f"{_SSH_DIRECTORY}/ssh_config")]
    while pending:
        for real, text in map(_read, _included_by(pending.pop())):
            is_new = real and real not in found and os.access(real, os.R_OK)
            if is_new and len(found) < _MAX_SSH_INCLUDES and _is_only_roots_to_change(real):
                found[real] = text
                pending.append(text)
    return tuple(found.items())


def _is_only_roots_to_change(path: str) -> bool:
    """A file that ssh would refuse on the host is refused in a run too."""
    status = os.stat(path)
    return status.st_uid == 0 and not status.st_mode & 0o022


def _included_by(config: str) -> list[str]:
    included = []
    for line in config.splitlines():
        words = line.replace("=", " ", 1).split()
        if words and words[0].lower() == "include":
            for word in words[1:]:
                included += _matches(os.path.join(_SSH_DIRECTORY, word.strip('"')))
    return included


def _matches(pattern: str) -> list[str]:
    if not entries(paths.parent(pattern)):  # as on most hosts, which need not pay for the import
        return []
    import glob

    return sorted(glob.glob(pattern))
