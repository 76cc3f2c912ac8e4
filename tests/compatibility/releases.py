"""Earlier releases, built from the history of this clone."""

import subprocess
import sys
import tempfile
from pathlib import Path

from support.installation import CHECKOUT, pip_install

LAST_RELEASE = "759fade"


def is_in_clone(commit):
    try:
        ask = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
        return subprocess.run(ask, cwd=CHECKOUT, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def build_wheel(source, directory):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    (wheel,) = directory.glob("*.whl")
    return wheel


def build_release(commit, directory):
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        return build_wheel(Path(source), directory)


def install(venv, *arguments):
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    done = pip_install(venv, "--prefer-binary", *arguments)
    assert done.returncode == 0, done.stderr
    return venv
