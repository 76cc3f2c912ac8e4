#!/usr/bin/env python3
"""Usage: like_docker.py -- COMMAND...

Runs COMMAND with the refusals of Docker's default seccomp profile, for a container with the default
capabilities. Needs no root. It is a stand-in for tests, not a boundary: 32-bit calls pass unfiltered.
"""

import ctypes
import errno
import os
import signal
import struct
import sys

# Each machine's column in the tables below, and its AUDIT_ARCH.
MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# Docker lists what it allows. These are the others, but for calls that kernels no longer implement.
REFUSED: dict[str, tuple[int, int | None]] = {
    "acct": (163, 89),
    "add_key": (248, 217),
    "bpf": (321, 280),
    "clock_settime": (227, 112),
    "delete_module": (176, 106),
    "fanotify_init": (300, 262),
    "finit_module": (313, 273),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fsopen": (430, 430),
    "fspick": (433, 433),
    "get_mempolicy": (239, 236),
    "init_module": (175, 105),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "io_uring_setup": (425, 425),
    "ioperm": (173, None),
    "iopl": (172, None),
    "kcmp": (312, 272),
    "kexec_file_load": (320, 294),
    "kexec_load": (246, 104),
    "keyctl": (250, 219),
    "lookup_dcookie": (212, 18),
    "lsm_get_self_attr": (459, 459),
    "lsm_list_modules": (461, 461),
    "lsm_set_self_attr": (460, 460),
    "mbind": (237, 235),
    "migrate_pages": (256, 238),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "move_pages": (279, 239),
    "open_by_handle_at": (304, 265),
    "open_tree": (428, 428),
    "perf_event_open": (298, 241),
    "pidfd_getfd": (438, 438),
    "pivot_root": (155, 41),
    "process_madvise": (440, 440),
    "quotactl": (179, 60),
    "quotactl_fd": (443, 443),
    "reboot": (169, 142),
    "request_key": (249, 218),
    "set_mempolicy": (238, 237),
    "set_mempolicy_home_node": (450, 450),
    "setdomainname": (171, 162),
    "sethostname": (170, 161),
    "setns": (308, 268),
    "settimeofday": (164, 170),
    "swapoff": (168, 225),
    "swapon": (167, 224),
    "sysfs": (139, None),
    "syslog": (103, 116),
    "umount2": (166, 39),
    "unshare": (272, 97),
    "uselib": (134, None),
    "userfaultfd": (323, 282),
    "ustat": (136, None),
    "vhangup": (153, 58),
}
CLONE, PERSONALITY, SOCKET = (56, 220), (135, 92), (41, 198)
CLONE3, NEWEST_KNOWN = 435, 466
NAMESPACE_FLAGS = 0x7E020000
PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)
AF_VSOCK = 40

LOAD, IF_EQUAL, IF_GREATER, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16  # Offsets in struct seccomp_data.
SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO = 0x7FFF0000, 0x50000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2


def instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def when(test: int, value: int, *body: bytes) -> list[bytes]:
    return [instruction(test, value, skip_if_false=len(body)), *body]


def build_filter(machine: str) -> list[bytes]:
    column, architecture = MACHINES[machine]
    allow = instruction(RETURN, SECCOMP_RET_ALLOW)
    refuse = instruction(RETURN, SECCOMP_RET_ERRNO | errno.EPERM)
    unknown = instruction(RETURN, SECCOMP_RET_ERRNO | errno.ENOSYS)
    argument = instruction(LOAD, FIRST_ARGUMENT)

    program = [instruction(LOAD, ARCHITECTURE), instruction(IF_EQUAL, architecture, skip_if_true=1), allow]
    program += [instruction(LOAD, NUMBER)]
    # ENOSYS makes libc fall back: to clone, whose flags a filter can read, or to an older call.
    program += when(IF_EQUAL, CLONE3, unknown) + when(IF_GREATER, NEWEST_KNOWN, unknown)
    for numbers in REFUSED.values():
        if (number := numbers[column]) is not None:
            program += when(IF_EQUAL, number, refuse)
    program += when(IF_EQUAL, CLONE[column], argument, *when(IF_ANY_BIT, NAMESPACE_FLAGS, refuse), allow)
    program += when(IF_EQUAL, SOCKET[column], argument, *when(IF_EQUAL, AF_VSOCK, refuse), allow)
    harmless = [step for value in PERSONALITIES for step in when(IF_EQUAL, value, allow)]
    program += when(IF_EQUAL, PERSONALITY[column], argument, *harmless, refuse)
    return [*program, allow]


def prctl(option: int, second: int, third: int = 0) -> None:
    arguments = map(ctypes.c_ulong, (second, third, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def install(program: list[bytes]) -> None:
    code = ctypes.create_string_buffer(b"".join(program))
    sock_fprog = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    try:
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(sock_fprog))
    except PermissionError:
        # Docker leaves no_new_privs off, but that takes CAP_SYS_ADMIN.
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(sock_fprog))


def main() -> None:
    if sys.argv[1:2] != ["--"] or not (command := sys.argv[2:]):
        sys.exit(__doc__)
    if (machine := os.uname().machine) not in MACHINES:
        sys.exit(f"like_docker.py: the system call numbers of {machine} are not known")
    install(build_filter(machine))
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"like_docker.py: {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main()
