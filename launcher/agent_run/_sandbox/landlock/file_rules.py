"""The landlock backend's seccomp rules for calls on files."""

from agent_run._policy import syscalls as common
from agent_run._policy.syscalls import Condition, Rule, equals

_ATTRIBUTE_CALLS = (
    "chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat",
    "utime", "utimes", "futimesat", "utimensat",
    "setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr",
)  # fmt: skip
# These change a file or a file system through a descriptor that is open only for reading. By type and number.
_ATTRIBUTE_IOCTLS = (
    0x6602, 0x6604, 0x6609, 0x6613, 0x6685,  # flags, ext4's version and migration, encryption, verity
    0x7602, 0x5820, 0x7211, 0xF50D,  # version, extended flags, FAT's attributes, f2fs's pinning
    0x9401, 0x940E, 0x940F, 0x9417, 0x9418, 0x941A, 0x9425, 0x943F,  # btrfs's subvolumes
)  # fmt: skip
# With those above, and open and openat, these are all the calls that take a path and that a run may make.
_PATH_CALLS = (
    "creat", "execve", "execveat", "chdir", "getcwd", "stat", "lstat", "statfs", "readlink", "readlinkat",
    "access", "faccessat", "faccessat2", "getxattr", "lgetxattr", "listxattr", "llistxattr",
    "inotify_add_watch", "mkdir", "mkdirat", "mknod", "mknodat", "symlink", "symlinkat", "link", "linkat",
    "unlink", "unlinkat", "rmdir", "rename", "renameat", "renameat2", "truncate", "bind", "connect",
)  # fmt: skip
# Their callers fall back to the above. The numbers are getxattrat, listxattrat and file_getattr.
_UNSERVED_PATH_CALLS = ("name_to_handle_at", "464", "465", "468")
_OPENINGS = (("open", 1), ("openat", 2))  # and the argument that holds their flags
_TIOCGPTPEER = 0x5441
_O_ACCMODE, _O_RDWR, _O_EXCL, _O_TRUNC, _O_PATH = 3, 2, 0o200, 0o1000, 0o10000000
_O_NOCTTY, _O_CLOEXEC = 0o400, 0o2000000
_O_DIRECTORY = {"x86_64": 0o200000, "aarch64": 0o40000}
_O_NOFOLLOW = {"x86_64": 0o400000, "aarch64": 0o100000}
_AT_FDCWD, _AT_EMPTY_PATH = 2**32 - 100, 0x1000


def to_broker(abi: int, *, has_listed: bool) -> tuple[str, ...]:
    return (
        *("attributes", "terminals", "shared-memory"),
        *(["truncation"] if abi < common.ABI_WITH_TRUNCATION else []),
        *(["listing"] if has_listed else []),
    )


def rules(machine: str, brokered: tuple[str, ...]) -> list[Rule]:
    found = [Rule(name, "broker") for name in _ATTRIBUTE_CALLS]
    found += [Rule("ioctl", "EPERM", (Condition(1, 0xFFFF, code),)) for code in _ATTRIBUTE_IOCTLS]
    found.append(Rule("ioctl", "broker", (equals(1, _TIOCGPTPEER),)))
    # Mode 3 is neither reading nor writing, so Landlock would ask for no right at all.
    found += [Rule(call, "EACCES", (Condition(flags, _O_ACCMODE, _O_ACCMODE),)) for call, flags in _OPENINGS]
    found.append(Rule("openat2", "ENOSYS"))  # its flags are out of seccomp's sight
    return found + (_for_every_path() if "paths" in brokered else _for_some_paths(machine, brokered))


def _for_every_path() -> list[Rule]:
    found = [Rule(name, "broker") for name in _PATH_CALLS]
    found += [Rule(name, "ENOSYS") for name in _UNSERVED_PATH_CALLS]
    for call, flags in _OPENINGS:
        found += [Rule(call, "broker", (Condition(flags, _O_ACCMODE, mode),)) for mode in range(_O_ACCMODE)]
    for call, flags in (("newfstatat", 3), ("statx", 2)):  # with this flag they are fstat, which is frequent
        found.append(Rule(call, "broker", (Condition(flags, _AT_EMPTY_PATH, 0),)))
    return found


def _for_some_paths(machine: str, brokered: tuple[str, ...]) -> list[Rule]:
    # The C library's ways to a semaphore or to shared memory, which init keeps out of the host's /dev/shm.
    # With O_NOCTTY, it is how musl and Go open the other end of a new terminal.
    found = [Rule("link", "broker"), Rule("linkat", "broker"), Rule("unlink", "broker")]
    if machine == "aarch64":
        found.append(Rule("unlinkat", "broker", (equals(0, _AT_FDCWD),)))
    for call, flags in _OPENINGS:
        for flag in (_O_EXCL, _O_NOFOLLOW[machine], _O_NOCTTY):
            found.append(Rule(call, "broker", (Condition(flags, _O_ACCMODE | flag, _O_RDWR | flag),)))
        # shm_open for reading. Few other opens have just these flags and no directory to start from.
        reading = _O_NOFOLLOW[machine] | _O_CLOEXEC
        mask = reading | _O_ACCMODE | _O_NOCTTY | _O_PATH | _O_DIRECTORY[machine]
        from_here = (equals(0, _AT_FDCWD),) if call == "openat" else ()
        found.append(Rule(call, "broker", (*from_here, Condition(flags, mask, reading))))
        if "listing" in brokered:
            mask = _O_ACCMODE | _O_TRUNC | _O_PATH | _O_DIRECTORY[machine]
            found.append(Rule(call, "broker", (Condition(flags, mask, _O_DIRECTORY[machine]),)))
        if "truncation" in brokered:  # opening for reading can truncate
            found.append(Rule(call, "broker", (Condition(flags, _O_ACCMODE | _O_TRUNC, _O_TRUNC),)))
    if "truncation" in brokered:
        found.append(Rule("truncate", "broker"))
    return found
