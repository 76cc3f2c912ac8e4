"""Serves a directory through FUSE as APFS would: names are kept as written, and found in any spelling.

It runs under Debian's Python, with the package python3-fusepy. Arguments: the directory, and the mount point.
"""

import os
import sys
import unicodedata

import fusepy

_FIELDS = ("st_mode", "st_ino", "st_nlink", "st_uid", "st_gid", "st_size", "st_atime", "st_mtime", "st_ctime")


def key(name):
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def real(path):
    found = sys.argv[1]
    for name in filter(None, path.split("/")):
        listed = os.listdir(found) if os.path.isdir(found) else []
        found += "/" + next((other for other in listed if key(other) == key(name)), name)
    return found


def at_path(call):
    return lambda self, path, *arguments: call(real(path), *arguments)


class Caseless(fusepy.Operations):
    chmod, chown, mkdir, readlink = map(at_path, (os.chmod, os.lchown, os.mkdir, os.readlink))
    open, rmdir, unlink = map(at_path, (os.open, os.rmdir, os.unlink))

    def getattr(self, path, file=None):
        status = os.lstat(real(path))
        return {field: getattr(status, field) for field in _FIELDS}

    def readdir(self, path, _):
        return [".", "..", *os.listdir(real(path))]

    def create(self, path, mode):
        return os.open(real(path), os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, file):
        return os.pread(file, size, offset)

    def write(self, path, data, offset, file):
        return os.pwrite(file, data, offset)

    def truncate(self, path, size, file=None):
        os.truncate(real(path), size)

    def release(self, path, file):
        os.close(file)

    def symlink(self, path, target):
        os.symlink(target, real(path))

    def rename(self, old, new):
        is_respelt = real(old) == real(new)
        os.rename(
            real(old), f"{real(os.path.dirname(new))}/{os.path.basename(new)}" if is_respelt else real(new)
        )


if __name__ == "__main__":
    uncached = dict.fromkeys(("entry_timeout", "attr_timeout", "negative_timeout"), 0)
    fusepy.FUSE(
        Caseless(), sys.argv[2], foreground=True, nothreads=True, use_ino=True, encoding="utf-8", **uncached
    )
