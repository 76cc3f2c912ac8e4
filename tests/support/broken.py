"""A private copy of the installed package with a protection broken, to prove that a trial can fail."""

import subprocess
import textwrap
from pathlib import Path

from support.account import Account


def broken_copy(account: Account, breaks: dict[str, str]) -> Path:
    """Appends code to these modules of `agent_run`. Returns the copy's virtual environment."""
    venv = account.directory / "broken"
    if subprocess.run(["cp", "-al", account.venv, venv], capture_output=True).returncode:
        subprocess.run(["cp", "-aT", "--remove-destination", account.venv, venv], check=True)
    for script in venv.glob("bin/agent-*"):
        _rewrite(script, script.read_text().replace(str(account.venv), str(venv)))
    (package,) = venv.glob("lib/*/site-packages/agent_run")
    for module, code in breaks.items():
        _rewrite(package / module, (package / module).read_text() + "\n" + textwrap.dedent(code))
    return venv


def _rewrite(path: Path, text: str) -> None:
    """The file is a hard link to the sound one, which must not change."""
    mode = path.stat().st_mode
    path.unlink()
    path.write_text(text)
    path.chmod(mode)
