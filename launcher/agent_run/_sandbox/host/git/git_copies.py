"""An attempt's private copies of git's configuration, in a directory of the host's.

The run sees two subdirectories. Beside them lies a manifest, from which anyone can merge the copies back.
"""

import contextlib
import os
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import git_layout, paths
from agent_run._policy.facts import Facts
from agent_run._policy.git_credentials import may_hold_credentials, without_credentials
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.mount_tree import Mount, MountTree
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.git import git_config
from agent_run._sandbox.host.no_follow import opened_directory, read_file, write_new

_MANIFEST, _FORMAT = "git-copies", 1
_STEERING = ("commondir", "config.worktree")
_NO_PACKED_REFS = b"# pack-refs with: peeled fully-peeled sorted \n"


class Copy(Struct, frozen=True):
    original: bytes
    name: str  # from the root of the copies
    at_start: bytes


class Manifest(Struct, frozen=True):
    format: int
    copies: list[Copy]
    unprotected: dict[bytes, int]  # files that steer git and that the run can write, with their change times


def create(root: str, mounts: Sequence[Mount]) -> list[Mount]:
    """Make the directories, and return mounts that lead to them."""
    os.mkdir(root, 0o700)
    provided = []
    for mount in mounts:
        if mount.path in git_layout.COPIES:
            os.mkdir(source := f"{root}/{paths.basename(mount.path)}", 0o700)
            mount = replace(mount, kind=git_layout.COPIES[mount.path], source=source)
        elif mount.why == git_layout.PACKED_REFS and mount.source:
            _ensure_packed_refs(mount.source)
        provided.append(mount)
    return provided


def _ensure_packed_refs(path: str) -> None:
    """A link can be mounted only over a file. This is what `git pack-refs` writes when it has no refs."""
    with contextlib.suppress(OSError), opened_directory(paths.parent(path)) as directory:
        write_new(paths.basename(path), _NO_PACKED_REFS, directory, mode=0o666)


def fill(root: str, mounts: Sequence[Mount], policy: Policy, facts: Facts) -> None:
    """The mounts may differ from those that were built. Such a sandbox is never used."""
    copies = []
    for mount in mounts:
        if mount.kind == "link" and paths.parent(mount.content) in git_layout.COPIES:
            with opened_directory(paths.parent(mount.path)) as directory:
                content = _without_credentials(read_file(paths.basename(mount.path), directory), policy)
            name = paths.relative(mount.content, git_layout.DIRECTORY)
            os.makedirs(paths.parent(f"{root}/{name}"), 0o700, exist_ok=True)
            write_new(f"{root}/{name}", content)
            if mount.why == git_layout.CONFIG_COPY:
                copies.append(Copy(os.fsencode(mount.path), name, content))
    manifest = Manifest(_FORMAT, copies, _unprotected(MountTree(mounts), policy, facts))
    write_new(f"{root}/{_MANIFEST}", msgspec.msgpack.encode(manifest))


def _unprotected(view: MountTree, policy: Policy, facts: Facts) -> dict[bytes, int]:
    directories = dict.fromkeys([*facts.git.directories, *(other.record for other in facts.git.worktrees)])
    files = (f"{directory}/{name}" for directory in directories for name in _STEERING)
    writable = (path for path in files if view.covering(path).kind == "write" and path not in policy.writable)
    return {path: _change_time(path) for path in map(os.fsencode, writable)}


def _change_time(path: bytes) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0


def _without_credentials(content: bytes, policy: Policy) -> bytes:
    if not may_hold_credentials(text := os.fsdecode(content)):
        return content
    from agent_run._policy.git_settings import config_text

    pairs = git_config.parse_what_is_valid(text)[0]
    shown = without_credentials(pairs, policy)
    return content if shown == pairs else os.fsencode(config_text(shown))


def merge_back(root: str) -> list[Log]:
    """For once the run is gone. Returns what a person should be told. To do it twice changes nothing."""
    try:
        manifest = msgspec.msgpack.decode(read_file(f"{root}/{_MANIFEST}", limit=1 << 30), type=Manifest)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return []  # the attempt had no copies, or never started
    changed = [copy for copy in manifest.copies if not _is_unchanged(root, copy)]
    times = manifest.unprotected
    appeared = [os.fsdecode(path) for path in times if _change_time(path) not in (0, times[path])]
    if manifest.format != _FORMAT or not (changed or appeared):
        return []
    from agent_run._sandbox.host.git import git_write_back

    edits = [(os.fsdecode(copy.original), copy.at_start, f"{root}/{copy.name}") for copy in changed]
    return git_write_back.write_back(edits, appeared)


def _is_unchanged(root: str, copy: Copy) -> bool:
    with contextlib.suppress(OSError):
        return read_file(f"{root}/{copy.name}") == copy.at_start
    return False
