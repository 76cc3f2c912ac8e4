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
_TIOCGPTPEER = 0x5441
_O_ACCMODE, _O_RDWR, _O_EXCL, _O_TRUNC, _O_PATH = 3, 2, 0o200, 0o1000, 0o10000000
_O_NOCTTY, _O_CLOEXEC = 0o400, 0o2000000
_O_DIRECTORY = {"x86_64": 0o200000, "aarch64": 0o40000}
_O_NOFOLLOW = {"x86_64": 0o400000, "aarch64": 0o100000}
_AT_FDCWD = 2**32 - 100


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
    # The C library's ways to a semaphore or to shared memory, which init keeps out of the host's /dev/shm.
    found += [Rule("link", "broker"), Rule("linkat", "broker"), Rule("unlink", "broker")]
    if machine == "aarch64":
        found.append(Rule("unlinkat", "broker", (equals(0, _AT_FDCWD),)))
    for call, flags in (("open", 1), ("openat", 2)):
        for flag in (_O_EXCL, _O_NOFOLLOW[machine]):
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
        # Mode 3 is neither reading nor writing, so Landlock would ask for no right at all.
        found.append(Rule(call, "EACCES", (Condition(flags, _O_ACCMODE, _O_ACCMODE),)))
    found.append(Rule("openat2", "ENOSYS"))  # its flags are out of seccomp's sight
    if "truncation" in brokered:
        found.append(Rule("truncate", "broker"))
    return found
