"""System calls that Python does not wrap. They keep the kernel's names and raise OSError."""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Callable

# PyDLL keeps the interpreter lock across a call, so the child of clone3 wakes up holding it.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_syscall = _libc["syscall"]  # a function object of its own
# As pointers, ctypes itself turns numbers, bytes, buffers and None into whole words.
_syscall.restype, _syscall.argtypes = ctypes.c_long, [ctypes.c_void_p] * 7
_UNUSED = (None,) * 6

# From 424 up, numbers are the same on every architecture.
_NUMBERS = {
    "open_tree": 428, "move_mount": 429, "fsopen": 430, "fsconfig": 431, "fsmount": 432, "clone3": 435,
    "openat2": 437, "mount_setattr": 442,
    "landlock_create_ruleset": 444, "landlock_add_rule": 445, "landlock_restrict_self": 446,
}  # fmt: skip
SUPPORTED_MACHINES = ("x86_64", "aarch64")
_NUMBERS_BY_MACHINE = {
    "rt_sigaction": (13, 134),
    "shmget": (29, 194),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "ptrace": (101, 117),
    "clone": (56, 220),
    "connect": (42, 203),
    "utimensat": (280, 88),
    "capget": (125, 90),
    "capset": (126, 91),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "umount2": (166, 39),
    "seccomp": (317, 277),
    "sched_setattr": (314, 274),
    "setns": (308, 268),
    "unshare": (272, 97),
    "signalfd4": (289, 74),
    "statx": (332, 291),
    "newfstatat": (262, 79),
}
MACHINE = os.uname().machine
PYTHON_BITS = 8 * struct.calcsize("P")  # uname describes the kernel, which also runs 32-bit programs
if MACHINE in SUPPORTED_MACHINES and PYTHON_BITS == 64:
    _NUMBERS |= {name: pair[SUPPORTED_MACHINES.index(MACHINE)] for name, pair in _NUMBERS_BY_MACHINE.items()}
else:
    _NUMBERS.clear()  # machine.py refuses every launch. Stopping a run needs none of these

AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000
CLONE_PARENT = 0x8000
_CLONE_INTO_CGROUP = 1 << 33
_LANDLOCK_RULE_PATH_BENEATH = 1
_PR_SET_NAME = 15
_SIGCHLD = 17
_RESOLVE_NO_MAGICLINKS, _RESOLVE_NO_SYMLINKS = 0x02, 0x04
_STATX_BYTES, _STATX_ATTR_MOUNT_ROOT = 256, 0x2000
_RESOLVE_CACHED, _AT_STATX_DONT_SYNC, _STATX_TYPE = 0x20, 0x4000, 1

Buffer = ctypes.Array[ctypes.c_char]


def syscall(name: str, *arguments: int | bytes | Buffer | None) -> int:
    if not _NUMBERS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS), name)
    result: int = _syscall(_NUMBERS[name], *arguments, *_UNUSED[len(arguments) :])
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), name)
    return result


def landlock_rule_adder(ruleset: int) -> Callable[[int, int], None]:
    """landlock_add_rule for rights beneath a descriptor. The arguments are converted once, for many calls."""
    call, pack = _libc.syscall, struct.Struct("=Qi").pack
    words = (_NUMBERS["landlock_add_rule"], ruleset, _LANDLOCK_RULE_PATH_BENEATH, 0)
    number, target, kind, flags = map(ctypes.c_long.from_param, words)

    def add(rights: int, descriptor: int) -> None:
        if call(number, target, kind, pack(rights, descriptor), flags) < 0:
            error = ctypes.get_errno()
            raise OSError(error, os.strerror(error), "landlock_add_rule")

    return add


def buffer(content: bytes) -> Buffer:
    return ctypes.create_string_buffer(content, len(content))


def prctl(option: int, value: int = 0) -> int:
    return syscall("prctl", option, value, 0, 0, 0)


def set_name(name: bytes) -> None:
    syscall("prctl", _PR_SET_NAME, name, 0, 0, 0)


def has_clone3() -> bool:
    """Docker's default filter answers ENOSYS."""
    try:
        syscall("clone3", None, 0)
    except OSError as error:
        return error.errno == errno.EINVAL
    return True


def clone(flags: int, entrances: list[int]) -> int:
    """Like fork, but the child is born in its namespaces. For single-threaded callers only.

    It is born in a cgroup too, if one of the entrances is that cgroup's directory. It has yet to `enter`.
    """
    for entrance in filter(_is_directory, entrances):
        exit_signal = 0 if flags & CLONE_PARENT else _SIGCHLD
        arguments = struct.pack("11Q", flags | _CLONE_INTO_CGROUP, 0, 0, 0, exit_signal, *[0] * 5, entrance)
        return syscall("clone3", arguments, len(arguments))
    return syscall("clone", flags | _SIGCHLD, 0, 0, 0, 0)


def enter(entrances: list[int]) -> None:
    """Join the cgroups that take a write to a file."""
    for entrance in entrances:
        if not _is_directory(entrance):
            os.write(entrance, b"0")


def _is_directory(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def reset_signal(number: int) -> None:
    """Unlike the C library, this also reaches the two signals that it reserves and posix_spawn ignores."""
    syscall("rt_sigaction", number, bytes(32), None, 8)


def open_path(path: str, directory: int = AT_FDCWD) -> int:
    """A handle on exactly this path. A link on the way is an error, and a last one is not followed."""
    how = struct.pack("3Q", os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    return syscall("openat2", directory, os.fsencode(path), how, len(how))


def open_directory(path: str) -> int:
    """For reading. No link is followed."""
    how = struct.pack("3Q", os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    return syscall("openat2", AT_FDCWD, os.fsencode(path), how, len(how))


def is_mount_root(descriptor: int) -> bool:
    syscall("statx", descriptor, b"", AT_EMPTY_PATH, 0, status := buffer(bytes(_STATX_BYTES)))
    (attributes,) = struct.unpack_from("Q", status, 8)
    return bool(attributes & _STATX_ATTR_MOUNT_ROOT)


def cached_type(path: bytes) -> tuple[int, int]:
    """A file's mode and device major, from the kernel's caches alone: no file system can make this wait."""
    how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_CACHED)
    file = syscall("openat2", AT_FDCWD, path, how, len(how))
    try:
        flags = AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
        syscall("statx", file, b"", flags, _STATX_TYPE, status := buffer(bytes(_STATX_BYTES)))
    finally:
        os.close(file)
    mode, major = struct.unpack_from("=28xH98xI", status)
    return mode, major


def open_path_for_another(path: bytes, directory: int, *, follow: bool) -> int:
    """Follows links, but none such as /proc/self/cwd, which would mean ours."""
    flags = os.O_PATH | os.O_CLOEXEC | (0 if follow else os.O_NOFOLLOW)
    how = struct.pack("3Q", flags, 0, _RESOLVE_NO_MAGICLINKS)
    return syscall("openat2", directory, path, how, len(how))
