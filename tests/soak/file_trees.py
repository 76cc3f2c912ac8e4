"""Random trees of files for `undos`, changes to them, and the observer's own reading of a tree."""

import hashlib
import os
import stat
from pathlib import Path
from random import Random

Tree = dict[str, tuple]  # by path: the kind, the mode, and the content or target

# The agent. It is given a list of steps, each the name of a function and its arguments.
AGENT = """import os, sys
def write(path, text, times):
    with open(path, "w") as file:
        file.write(text * times)
for name, *arguments in eval(sys.argv[1]):
    (write if name == "write" else getattr(os, name))(*arguments)"""


def plant(root: Path, random: Random) -> list[tuple]:
    """Makes a tree, and returns an agent's steps that change it in most of the ways that there are."""
    steps: list[tuple] = []

    def text() -> tuple[str, int]:
        return f"{random.random()}\n", random.choice([0, 1, 1, 1, 300, 300, 20_000])

    def file(path: str, mode: int = 0o644) -> str:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        line, times = text()
        (root / path).write_text(line * times)
        (root / path).chmod(mode)
        return path

    def sometimes(*some: tuple) -> None:
        steps.extend(some if random.random() < 0.8 else ())

    steps.append(("write", file("src/edited"), "by the agent\n", 1))
    file("src/untouched")
    sometimes(("write", file("src/deep/er/rewritten", 0o600), *text()))
    sometimes(("unlink", file("src/deleted", 0o755)))
    sometimes(("write", "src/added", *text()))
    sometimes(("chmod", file("mode"), 0o700), ("chmod", "src/deep", 0o711))
    sometimes(("rename", os.path.dirname(file("old/moved")), "new"))
    sometimes(("unlink", file("was-a-file")), ("mkdir", "was-a-file"), ("write", "was-a-file/inner", *text()))
    sometimes(("unlink", file("was-a-dir/inner")), ("rmdir", "was-a-dir"), ("write", "was-a-dir", *text()))
    (root / "link").symlink_to("mode")
    sometimes(("unlink", "link"), ("symlink", "src", "link"))
    (root / "empty").mkdir()
    sometimes(("rmdir", "empty"))
    os.link(root / file("twin-a"), root / "twin-b")
    sometimes(("write", "twin-a", *text()))
    # Modes that shut the owner out, which a snapshot or an undo must lift for a moment.
    file("read-only/inner")
    (root / "read-only").chmod(0o555)
    sometimes(("chmod", "read-only", 0o755), ("unlink", "read-only/inner"), ("chmod", "read-only", 0o555))
    sometimes(("write", file("closed/inner", 0o200), *text()), ("chmod", "closed", 0o300))
    return steps


def read(root: Path, inside: str = "") -> Tree:
    tree: Tree = {}
    for name in os.listdir(root / inside):
        path = root / (relative := os.path.join(inside, name))
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            tree[relative] = ("link", 0, os.readlink(path))
            continue
        mode, is_directory = stat.S_IMODE(status.st_mode), stat.S_ISDIR(status.st_mode)
        is_closed = not os.access(path, os.R_OK)
        if is_closed:
            path.chmod(mode | stat.S_IRUSR)
        if is_directory:
            tree |= {relative: ("directory", mode, None), **read(root, relative)}
        else:
            tree[relative] = ("file", mode, hashlib.sha1(path.read_bytes()).hexdigest()[:10])
        if is_closed:
            path.chmod(mode)
    return tree


def differences(found: Tree, wanted: Tree) -> list[str]:
    paths = sorted(path for path in {*found, *wanted} if found.get(path) != wanted.get(path))
    return [f"{path} is {found.get(path)}, not {wanted.get(path)}" for path in paths]


def open_up(root: Path) -> None:
    """So that it can be removed."""
    for name in ("read-only", "closed"):
        if (root / name).exists():
            (root / name).chmod(0o700)
