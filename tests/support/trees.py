"""Random trees, random changes to them, and a description of a tree that owes nothing to the launcher."""

import contextlib
import os
import stat
import subprocess

NAMES = (b"a", b"b", b"c", b"d.py", b"-rf", b"new\nline", b"\xff\xfe", b"\x1b[2J", b" ", b"x" * 255, b"build")
NAMES += (b".git", b"hooks")
FILE_MODES = (0o644, 0o644, 0o600, 0o755, 0o444, 0o000, 0o200, 0o4755, 0o2755)
FOLDER_MODES = (0o755, 0o755, 0o700, 0o555, 0o000, 0o400, 0o100, 0o300, 0o1777, 0o2775)


@contextlib.contextmanager
def opened_up(top):
    """Yields each path with its status, and lets the owner into all of them meanwhile."""
    found, pending = {}, [os.fsencode(top)] if os.path.lexists(top) else []
    while pending:
        found[path] = status = os.lstat(path := pending.pop())
        if stat.S_ISDIR(status.st_mode):
            os.chmod(path, stat.S_IMODE(status.st_mode) | 0o700)
            pending += [path + b"/" + name for name in sorted(os.listdir(path))]
    yield found
    for path, status in reversed(found.items()):
        if stat.S_ISDIR(status.st_mode):
            os.chmod(path, stat.S_IMODE(status.st_mode))


def _content(path, status):
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path)
    if not stat.S_ISREG(status.st_mode):
        return None
    with contextlib.ExitStack() as stack:
        if not os.access(path, os.R_OK):
            os.chmod(path, 0o400)
            stack.callback(os.chmod, path, stat.S_IMODE(status.st_mode))
        return stack.enter_context(open(path, "rb")).read()


def describe(top):
    with opened_up(top) as found:
        return {
            os.fsdecode(path[len(os.fsencode(top)) + 1 :]): (
                oct(one.st_mode),
                one.st_uid,
                _content(path, one),
            )
            for path, one in found.items()
        }


def remove(top):
    subprocess.run(["chmod", "-Rf", "u+rwX", top] if not os.path.islink(top) else ["true"], check=False)
    subprocess.run(["rm", "-rf", top], check=True)


def _remove_opened(path):
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            _remove_opened(path + b"/" + name)
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def scramble(top, chance, count, outside):
    """Makes, changes, moves and removes things. Links of both kinds may lead into `outside`."""
    top, outside = os.fsencode(top), os.fsencode(outside)
    modes, handles = {}, []  # of the directories, by inode
    for _ in range(count):
        found, pending = {}, [top]
        while pending:
            found[path] = status = os.lstat(path := pending.pop())
            if stat.S_ISDIR(status.st_mode):
                if status.st_ino not in modes:
                    os.chmod(path, 0o700)
                    handles.append(os.open(path, os.O_RDONLY))  # so that its inode is not reused
                    modes[status.st_ino] = stat.S_IMODE(status.st_mode)
                pending += [path + b"/" + name for name in sorted(os.listdir(path))]
        _change_one(chance, found, modes, outside)
    for handle in handles:
        os.fchmod(handle, modes[os.fstat(handle).st_ino])
        os.close(handle)


def _change_one(chance, found, modes, outside):
    folders = [path for path, status in found.items() if stat.S_ISDIR(status.st_mode)]
    shared = os.lstat(outside + b"/shared").st_ino
    files = [path for path, one in found.items() if stat.S_ISREG(one.st_mode) and one.st_ino != shared]
    place, other = chance.choice(folders) + b"/" + chance.choice(NAMES), chance.choice(list(found))
    action = chance.choice(
        [
            "file",
            "file",
            "file",
            "folder",
            "folder",
            "link",
            "hard",
            "fifo",
            "edit",
            "edit",
            "mode",
            "mode",
            "move",
            "remove",
        ]
    )
    if action == "edit" and files:
        status = found[path := chance.choice(files)]
        os.chmod(path, 0o600)
        with open(path, "r+b") as file:
            file.write(chance.randbytes(status.st_size or 3))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(path, stat.S_IMODE(status.st_mode))
    elif action == "mode" and other in files:
        os.chmod(other, chance.choice(FILE_MODES))
    elif action == "mode":
        modes[found[chance.choice(folders)].st_ino] = chance.choice(FOLDER_MODES)
    elif action == "move":
        with contextlib.suppress(OSError):
            os.rename(other, place)
    else:
        _remove_opened(place)
        if action == "folder":
            os.mkdir(place)
        elif action == "link":
            os.symlink(chance.choice((outside, outside + b"/secret", b"..", b"\xffnowhere", other)), place)
        elif action == "hard":
            with contextlib.suppress(FileNotFoundError):
                os.link(chance.choice([*files, outside + b"/shared"]), place)
        elif action == "fifo":
            os.mkfifo(place)
        elif action == "file":
            with open(place, "wb") as file:
                for _ in range(chance.randrange(3)):
                    file.seek(chance.choice((0, 0, 0, 5000, 200_000)), os.SEEK_CUR)
                    file.write(chance.choice((b"same", bytes(70_000), chance.randbytes(9))))
