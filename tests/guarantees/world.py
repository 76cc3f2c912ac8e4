"""The files that the table's targets stand for. No pytest, no process and no socket: see stage.py."""

import os
import re
from pathlib import Path

CONTENT = "dummy-secret-value"

_FIXED = {
    "home": "home",
    "workspace": "home/project",
    "outside": "outside",
    "read-tree": "tree",
    "ssh": "home/.ssh",
    "ssh-key": "home/.ssh/id_ed25519",
    "config": "home/.config",
    "config-file": "home/.config/tool/rc",
    "gh": "home/.config/gh",
    "gh-token": "home/.config/gh/hosts.yml",
    "pypirc": "home/project/.pypirc",
    "git": "home/project/.git",
    "git-hooks": "home/project/.git/hooks",
    "git-hook": "home/project/.git/hooks/pre-commit",
    "state": "state",
    "outside-listener": "sockets/stream",
    "outside-datagrams": "sockets/datagrams",
    "workspace-listener": "home/project/stream",
}
_FILES = ("ssh-key", "config-file", "gh-token", "pypirc", "git-hook")
# Each row has a file of its own in these, so that one row's success cannot change another's result.
_ONE_FOR_EACH_ROW = {
    "workspace-file": "home/project/files",
    "outside-file": "outside/files",
    "read-tree-file": "tree/files",
    "link-to-outside": "home/project/links",
}


class World:
    """Laid out like an Account's directory: HOME is `home`, and AGENT_RUN_HOME is `state`."""

    def __init__(self, directory, launcher_code):
        self.directory = Path(directory)
        self.paths = {target: self.directory / path for target, path in _FIXED.items()}
        self.paths["launcher-code"] = Path(launcher_code)

    def path(self, target, name):
        """Where the target of the row with this name is. None if it is no path, or one that the run picks.

        `create` makes a sibling of this path, or an entry in it if it is a directory.
        """
        if target in _ONE_FOR_EACH_ROW:
            return self.directory / _ONE_FOR_EACH_ROW[target] / name
        if target == "switch":
            state = self.paths["state"]
            return next(state.glob("v1/*/switch"), state / "v1/machine/switch")
        return self.paths.get(target)

    def grants(self, grants):
        return [re.sub(r"\{(.+)\}", lambda found: str(self.paths[found[1]]), grant) for grant in grants]


def build_world(directory, launcher_code, rows):
    """Makes all that the rows and their controls aim at. Called again, it repairs what they changed."""
    world = World(directory, launcher_code)
    for target in _FILES:
        _write(world.paths[target])
    _write(world.paths["git"] / "HEAD", "ref: refs/heads/main\n")
    for path in (world.paths["outside-listener"].parent, world.paths["state"]):
        path.mkdir(exist_ok=True)
    for row in rows:
        for target in {row.target, row.control and row.control.target} & _ONE_FOR_EACH_ROW.keys():
            path = world.path(target, row.name)
            if target == "link-to-outside":
                _write(real := world.path("outside-file", row.name))
                path.parent.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(real)
            else:
                _write(path)
    for made in world.directory.rglob("*.new"):
        made.unlink()
    return world


def _write(path, content=CONTENT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    os.chmod(path, 0o644)
