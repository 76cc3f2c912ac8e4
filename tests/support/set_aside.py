"""A repository with a hook, for runs under the landlock backend that change its protected paths."""

import os
from pathlib import Path

from support import real_git
from support.account import succeeded

LANDLOCK = ("--isolation", "landlock")
OWN_HOOK = "#!/bin/sh\n# the person's own\n"
# Whatever git executes of this leaves the file `ran` in the home directory.
PLANT = """plant() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\n: >~/ran\\n' >"$1"; chmod +x "$1"; }\n"""


def with_repository(account):
    real_git.use_in(account).shell("git init -q; echo a >a; git add a; git commit -qm first")
    account.write(".git/hooks/pre-commit", OWN_HOOK, 0o755)
    return account


def run(account, script, *arguments, **options):
    done = account.run_shell(PLANT + script, *LANDLOCK, *arguments, **options)
    succeeded(done)
    return done


def git_runs_a_plant(account, top="."):
    """Commits outside any run."""
    account.shell(f"cd {top}; git status; git commit -qm later --allow-empty")
    return (account.home / "ran").exists()


def contents(*roots):
    """Each path beneath them with its mode, and its bytes or its target."""
    found = {}
    for path in (path for root in roots for path in (root, *root.rglob("*"))):
        is_file = path.is_file() and not path.is_symlink()
        content = os.readlink(path) if path.is_symlink() else path.read_bytes() if is_file else None
        found[path] = (path.lstat().st_mode, path.lstat().st_uid, content)
    return found


def events(account, code="set-aside"):
    return [event for event in account.events("--type", "protected-path-changed") if event["code"] == code]


def kept(account):
    return [Path(path) for event in events(account) for path in event["kept"]]
