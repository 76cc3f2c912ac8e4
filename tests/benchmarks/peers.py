"""Other sandboxes, each set up to run /bin/true with a writable workspace and no network."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

DIRECTORY = Path(sys.prefix, "peers")
FROM_PYPI = ("nono-py==0.16.0", "sandlock==0.9.0")
FROM_NPM = ("@anthropic-ai/sandbox-runtime@0.0.78", "@openai/codex@0.177.3")
SYSTEM = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if Path(path).exists()]


def require(**packages):
    for program, package in packages.items():
        if not shutil.which(program):
            sys.exit(f"This benchmark needs {program}. Install the package {package}")


@functools.cache
def install():
    require(bwrap="bubblewrap", socat="socat", rg="ripgrep", npm="npm")
    stamp, wanted = DIRECTORY / "ready", " ".join(FROM_PYPI + FROM_NPM)
    if not stamp.exists() or stamp.read_text() != wanted:
        pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", DIRECTORY, *FROM_PYPI]
        for command in (pip, ["npm", "install", "--prefix", DIRECTORY, *FROM_NPM]):
            subprocess.run(command, check=True, capture_output=True)
        stamp.write_text(wanted)
    sys.path.append(str(DIRECTORY))


def checked(exit_code):
    assert exit_code == 0, exit_code


def command(*words, **options):
    return lambda: checked(subprocess.run(words, capture_output=True, **options).returncode)


def bubblewrap(workspace):
    install()
    mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--bind", workspace, workspace]
    return command(shutil.which("bwrap"), "--unshare-all", *mounts, "/bin/true")


def nono(workspace):
    install()
    import nono_py

    rights = nono_py.CapabilitySet()
    for path in SYSTEM:
        rights.allow_path(path, nono_py.AccessMode.READ)
    rights.allow_path(str(workspace), nono_py.AccessMode.READ_WRITE)
    rights.block_network()
    return lambda: checked(nono_py.sandboxed_exec(rights, ["/bin/true"], cwd=str(workspace)).exit_code)


def sandlock(workspace):
    install()
    import sandlock

    box = sandlock.Sandbox(fs_readable=SYSTEM, fs_writable=[str(workspace)])
    return lambda: checked(box.run(["/bin/true"]).exit_code)


def srt_words(account):
    install()
    files = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    settings = {"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": files}
    path = account.write(account.outside / "srt.json", json.dumps(settings))
    return DIRECTORY / "node_modules/.bin/srt", "--settings", path, "/bin/true"


def codex_words():
    """Its native program. The npm launcher in front of it would add Node's start."""
    install()
    (native,) = DIRECTORY.glob("node_modules/@openai/codex-*/vendor/*/bin/codex")
    return native, "sandbox", "-P", ":workspace", "--", "/bin/true"
