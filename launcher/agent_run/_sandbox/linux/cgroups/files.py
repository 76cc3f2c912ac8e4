"""Reading and writing cgroup files."""

import errno
import os


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CLOEXEC)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


def read(path: str) -> str:
    """Empty if the file or its cgroup does not exist."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode()
    except PermissionError:
        raise
    except OSError:
        return ""


def read_number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def read_counters(path: str) -> dict[str, int]:
    words = read(path).split()
    return {key: int(value) for key, value in zip(words[::2], words[1::2], strict=True)}


def write_if_there(path: str, value: object) -> bool:
    try:
        write(path, value)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):  # the latter if removed after the open
            raise
        return False
    return True


def members(directory: str) -> list[int]:
    return [int(pid) for pid in read(f"{directory}/cgroup.procs").split()]


def deepest_first(directory: str) -> list[str]:
    try:
        if os.stat(directory).st_nlink == 2:  # no subdirectory, and listing a cgroup is slow
            return [directory]
        with os.scandir(directory) as entries:
            children = [entry.path for entry in entries if entry.is_dir()]
    except OSError:
        return []
    return [*(path for child in children for path in deepest_first(child)), directory]
