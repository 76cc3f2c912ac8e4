"""What a snapshot needs from the file systems of each platform."""

import contextlib
import errno
import fcntl
import os
import signal
import stat
import sys
from collections.abc import Iterator

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY

if sys.platform == "darwin":

    def mount_points() -> dict[str, str]:
        """Here a mount shows only in its device number."""
        return {}

    class Pinned:
        def __init__(self, name: str, directory: int) -> None:
            self._name, self._directory = name, directory
            self.status = os.lstat(name, dir_fd=directory)

        def chmod(self, mode: int) -> None:
            os.chmod(self._name, mode, dir_fd=self._directory, follow_symlinks=False)

        def chown(self, uid: int, gid: int) -> None:
            os.chown(self._name, uid, gid, dir_fd=self._directory, follow_symlinks=False)

        def open(self, flags: int = _READ) -> int:
            descriptor = os.open(self._name, flags | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=self._directory)
            if not os.path.samestat(os.fstat(descriptor), self.status):
                os.close(descriptor)
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return descriptor

        def close(self) -> None:
            pass

    def reflink(source: int, target: int) -> bool:
        return False

    def is_open_for_writing(file: int) -> bool:
        return False

else:
    from agent_run._sandbox.linux.mount_table import read_mount_table

    _FICLONE, _F_SETSIG, _F_SETLEASE = 0x40049409, 10, 1024

    def mount_points() -> dict[str, str]:
        """The kind of file system at each."""
        return {mount.point: mount.filesystem for mount in read_mount_table()}

    class Pinned:
        """Holds whatever has a name, without opening it. It stays the same thing if the name is reused."""

        def __init__(self, name: str, directory: int) -> None:
            self._handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
            self.status = os.fstat(self._handle)

        def chmod(self, mode: int) -> None:
            os.chmod(f"/proc/self/fd/{self._handle}", mode)

        def chown(self, uid: int, gid: int) -> None:
            os.chown(f"/proc/self/fd/{self._handle}", uid, gid)  # it stops at a link that was pinned

        def open(self, flags: int = _READ) -> int:
            return os.open(f"/proc/self/fd/{self._handle}", flags)

        def close(self) -> None:
            os.close(self._handle)

    def reflink(source: int, target: int) -> bool:
        """Makes the target share the source's blocks until either is written, where that can be done."""
        try:
            fcntl.ioctl(target, _FICLONE, source)
        except OSError:
            return False
        return True

    def is_open_for_writing(file: int) -> bool:
        """By any process, or in a mapping. The kernel gives no read lease on such a file."""
        try:
            fcntl.fcntl(file, _F_SETSIG, signal.SIGURG)  # a broken lease would send SIGIO, which kills
            fcntl.fcntl(file, _F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, _F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return error.errno == errno.EAGAIN
        return False


@contextlib.contextmanager
def pinned(name: str, directory: int, kind: int) -> Iterator[Pinned]:
    """Fails unless the name is of this kind, such as `stat.S_IFREG`. So no link, FIFO or device is opened."""
    with contextlib.closing(Pinned(name, directory)) as found:
        if stat.S_IFMT(found.status.st_mode) != kind:
            raise OSError(errno.ESTALE, "Something else has taken its place", name)
        yield found
