"""The wheel, installed outside the checkout where any account can run it. Kernel tests use nothing else."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
NOBODY = 65534


def as_account(uid):
    """Arguments for subprocess."""
    return {} if uid == os.geteuid() else {"user": uid, "group": uid, "extra_groups": []}


def can_run(python, uid):
    check = [python, "-I", "-c", "import sys, venv; sys.exit(sys.version_info < (3, 11))"]
    try:
        return subprocess.run(check, cwd="/", capture_output=True, **as_account(uid)).returncode == 0
    except OSError:
        return False


def pip_install(venv, *arguments):
    pip = [venv / "bin/pip"]
    if not pip[0].exists():
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    command = [*pip, "install", "-c", CHECKOUT / "constraints.txt", *arguments]
    return subprocess.run(command, capture_output=True, text=True, umask=0o022)


def install(base):
    """Returns the virtual environment. Parallel workers share one."""
    if ready_made := os.environ.get("AGENT_RUN_TEST_VENV"):
        return Path(ready_made)
    venv = base / "venv"
    with open(base / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (venv / "bin/agent-run").exists():
            uid = NOBODY if os.geteuid() == 0 else os.geteuid()
            candidates = [os.path.realpath(sys.executable), "/usr/bin/python3"]
            usable = (python for python in candidates if can_run(python, uid))
            chosen = os.environ.get("AGENT_RUN_TEST_PYTHON")  # it may be too new for our own pip
            make = [chosen or next(usable, sys.executable), "-m", "venv", *["--without-pip"] * (not chosen)]
            subprocess.run([*make, venv], check=True, umask=0o022)
            build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", base]
            subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
            done = pip_install(venv, "--prefer-binary", f"{next(base.glob('*.whl'))}[operator]", "pytest")
            assert done.returncode == 0, done.stderr
            add_older_landlock(venv)
    return venv


def add_older_landlock(venv):
    """A worker gets its caller's environment only after it has started."""
    (packages,) = venv.glob("lib/*/site-packages")
    shutil.copy(CHECKOUT / "tests/support/older_landlock.py", packages)
    wanted = "'OLDER_LANDLOCK_ABI' in os.environ or 'worker.main' in ''.join(sys.orig_argv)"
    hook = f"import os, sys; sys.platform == 'linux' and ({wanted}) and __import__('older_landlock')\n"
    (packages / "older_landlock.pth").write_text(hook)
    for path in packages.glob("older_landlock.*"):
        path.chmod(0o644)
