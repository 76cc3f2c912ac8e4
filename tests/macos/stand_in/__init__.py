"""A Mac, played by Linux. The installed launcher is copied, loses its `linux` package, and is told that it is
on darwin. These modules then answer the calls that only a Mac has. They show our side of each call, and
nothing about Apple's.
"""

import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def install(venv, target):
    """Returns the new virtual environment."""
    subprocess.run([(venv / "bin/python").resolve(), "-m", "venv", "--without-pip", target], check=True)
    (source,), (packages,) = (path.glob("lib/*/site-packages") for path in (venv, target))
    left_out = shutil.ignore_patterns("older_landlock*")
    shutil.copytree(source, packages, ignore=left_out, dirs_exist_ok=True)
    package = packages / "agent_run"
    shutil.rmtree(package / "_sandbox/linux")
    for module in package.rglob("*.py"):
        text = module.read_text().replace("sys.platform", "'darwin'")
        module.write_text(text.replace("/usr/bin/sandbox-exec", f"{target}/bin/sandbox-exec"))
    for name in ("kernel.py", "libsystem.py"):
        shutil.copy(HERE / name, package / "_sandbox/macos")
    with open(package / "__init__.py", "a") as file:
        file.write("\nimport agent_run._sandbox.macos.kernel\n")
    shutil.copy(HERE.parents[1] / "seatbelt/evaluator.py", packages)
    programs = {name: venv / "bin" / name for name in ("agent-run", "agent-ctl")}
    for name, program in (programs | {"sandbox-exec": HERE / "sandbox_exec.py"}).items():
        text = program.read_text().replace(str(venv), str(target))
        (target / "bin" / name).write_text(f"#!{target}/bin/python -I\n{text}")
        (target / "bin" / name).chmod(0o755)
    subprocess.run([target / "bin/python", "-m", "compileall", "-qf", package], check=True)
    return target
