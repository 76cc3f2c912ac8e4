"""The installed commands, in an environment whose every Python first runs some code of the test's."""

import subprocess
from pathlib import Path


def with_startup_code(venv: Path, directory: Path, code: str) -> Path:
    """Returns the new environment. It borrows the packages of `venv`."""
    subprocess.run([venv / "bin/python", "-m", "venv", "--without-pip", directory], check=True)
    (borrowed,), (packages,) = (one.glob("lib/*/site-packages") for one in (venv, directory))
    (packages / "startup_code.py").write_text(code)
    (packages / "startup_code.pth").write_text(f"{borrowed}\nimport startup_code\n")
    for name in ("agent-run", "agent-ctl"):
        script = directory / "bin" / name
        script.write_text((venv / "bin" / name).read_text().replace(str(venv), str(directory)))
        script.chmod(0o755)
    return directory
