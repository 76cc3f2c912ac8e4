"""The system calls that name a file, and where each has its arguments. Init loads this too."""

from agent_run._sandbox.linux.libc import AT_EMPTY_PATH

_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400


class Operand:
    """One file that a call names. `directory`, `path` and `flags` are the positions of arguments."""

    def __init__(
        self, action: str, directory: int | None, path: int | None, flags: int | None = None, *, follows: bool
    ) -> None:
        self.action, self.directory, self.path, self.flags = action, directory, path, flags
        self._follows = follows

    def follows(self, arguments: list[int]) -> bool:
        """Whether a link at the end of the path is followed."""
        flags = 0 if self.flags is None else arguments[self.flags]
        return not flags & _AT_SYMLINK_NOFOLLOW if self._follows else bool(flags & _AT_SYMLINK_FOLLOW)


def _by_path(action: str, path: int = 0, *, follows: bool = True) -> Operand:
    return Operand(action, None, path, follows=follows)


def _at(action: str, directory: int = 0, flags: int | None = None, *, follows: bool = True) -> Operand:
    return Operand(action, directory, directory + 1, flags, follows=follows)


# The actions are explained in _policy/tracing/access.py. `open` and `access` are refined by their flags.
_CALLS_BY_OPERANDS: list[tuple[str, tuple[Operand, ...]]] = [
    ("open", (_by_path("open"),)),
    ("openat openat2", (_at("open"),)),
    ("creat", (_by_path("create"),)),
    ("execve", (_by_path("exec"),)),
    ("execveat", (_at("exec", flags=4),)),
    ("stat statfs chdir getxattr listxattr", (_by_path("probe"),)),
    ("lstat readlink lgetxattr llistxattr", (_by_path("probe", follows=False),)),
    ("newfstatat", (_at("probe", flags=3),)),
    ("statx", (_at("probe", flags=2),)),
    ("readlinkat", (_at("probe", follows=False),)),
    ("inotify_add_watch", (_by_path("probe", 1),)),
    ("access", (_by_path("access"),)),
    ("faccessat", (_at("access"),)),
    ("faccessat2", (_at("access", flags=3),)),
    ("mkdir mknod", (_by_path("make", follows=False),)),
    ("mkdirat mknodat", (_at("make", follows=False),)),
    ("symlink", (_by_path("symlink", 1, follows=False),)),
    ("symlinkat", (_at("symlink", 1, follows=False),)),
    ("link", (_by_path("link", follows=False), _by_path("make", 1, follows=False))),
    ("linkat", (_at("link", flags=4, follows=False), _at("make", 2, follows=False))),
    ("unlink rmdir", (_by_path("remove", follows=False),)),
    ("unlinkat", (_at("remove", follows=False),)),
    ("rename", (_by_path("remove", follows=False), _by_path("replace", 1, follows=False))),
    ("renameat renameat2", (_at("remove", follows=False), _at("replace", 2, follows=False))),
    ("truncate", (_by_path("write"),)),
    ("chmod chown utime utimes setxattr removexattr", (_by_path("change"),)),
    ("lchown lsetxattr lremovexattr", (_by_path("change", follows=False),)),
    ("fchmod fchown fsetxattr fremovexattr", (Operand("change", 0, None, follows=False),)),
    ("fchmodat futimesat", (_at("change"),)),
    ("fchmodat2 utimensat", (_at("change", flags=3),)),
    ("fchownat", (_at("change", flags=4),)),
]
FILE_CALLS = {name: operands for names, operands in _CALLS_BY_OPERANDS for name in names.split()}

# With this flag in this argument they are the C library's fstat, which is frequent and names no path.
ON_A_DESCRIPTOR = {"newfstatat": (3, AT_EMPTY_PATH), "statx": (2, AT_EMPTY_PATH)}
SOCKET_CALLS = ("connect", "bind")
# glibc makes this call in each new process and ignores the result. A fork that waited for init could fail.
AFTER_A_FORK = "set_robust_list"
