"""What other sandboxes broke."""

import os
import shutil
import signal

import pytest

from support.account import CODING, SECRET, succeeded, wait_until


def test_streams_and_status_pass_through_and_the_launcher_is_silent(account):
    data = bytes(range(256)) * 1000
    done = account.run(*CODING, "sh", "-c", "cat; echo oops >&2; exit 7", input=data, text=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, data, b"oops\n")
    account.shell("agent-run sh -c 'echo to a file >/dev/stdout' >../out")
    assert (account.home / "out").read_text() == "to a file\n"


def test_signals_start_out_as_they_would_outside(account):
    status = succeeded(account.run("grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"))
    assert [int(line.split()[1], 16) for line in status.splitlines()] == [0, 0]


def test_closed_streams_and_odd_arguments(account):
    account.shell("agent-run true <&- >&- 2>&-")
    done = account.run("printf", "%s|", b"\xff\n", "", "--name", text=False)
    assert done.stdout == b"\xff\n||--name|"
    assert account.ps("-a")[-1]["command"][2] == "\\xff\n"


def test_threads_and_local_ipc_need_no_grant(account):
    done = account.run_python(
        """
        import asyncio, http.server, socket, tempfile, threading, time, urllib.request
        asyncio.run(asyncio.to_thread(time.sleep, 0.1))
        server = socket.socket(socket.AF_UNIX)
        server.bind(path := tempfile.mkdtemp() + "/s")
        server.listen()
        socket.socket(socket.AF_UNIX).connect(path)
        web = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=web.handle_request).start()
        print(urllib.request.urlopen(f"http://localhost:{web.server_port}").status)
        """
    )
    assert succeeded(done) == "200\n"


def test_multiprocessing(account):
    account.write(
        "pool.py",
        """
        import multiprocessing
        if __name__ == "__main__":
            for method in ("fork", "forkserver", "spawn"):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    print(sum(pool.map(abs, [-1, -2])))
            with multiprocessing.Manager() as manager:
                print(manager.dict(a=3)["a"])
        """,
    )
    assert succeeded(account.run("--grant", "subprocess", "python", "pool.py")).split() == ["3"] * 4


def test_node(account, needs):
    needs("node")
    script = """
        console.log(String(require("child_process").execSync("echo child")).trim());
        new (require("worker_threads").Worker)("console.log('worker')", {eval: true});
    """
    assert succeeded(account.run("--grant", "subprocess", "node", "-e", script)) == "child\nworker\n"


def test_pytest(account):
    account.write("test_it.py", "def test_it(tmp_path, capfd):\n    (tmp_path / 'f').touch()")
    account.write("private/key", SECRET)
    account.write(".env", SECRET)
    assert "1 passed" in succeeded(account.run("--profile", "coding", "--hide", "private", "pytest", "-q"))


def test_devices_and_scratch_space_work_privately(account):
    places = [
        f"{place}/{account.marker}" for place in ("/dev/shm", "/tmp", "/var/tmp", account.home / ".cache")
    ]
    script = f"echo x >/dev/null; head -c 9 /dev/urandom | wc -c; mkdir ~/.cache; touch {' '.join(places)}"
    assert succeeded(account.run("--grant", "subprocess", "sh", "-ec", script)) == "9\n"
    assert not any(map(os.path.exists, places))
    assert account.errno_of(f"open('{places[1]}')") == "ENOENT"


@pytest.mark.parametrize(
    ("shim", "tool", "credential"),
    [
        (".pyenv/shims", ".pyenv/versions/3.12.1/bin", ".pypirc"),
        (".local/bin", ".local/share/uv/python/cpython-3.12/bin", ".local/share/uv/credentials/a.toml"),
        (".nvm/versions/node/v22/bin", ".nvm/versions/node/v22/lib", ".nvm/versions/node/v22/etc/npmrc"),
        (".cargo/bin", ".rustup/toolchains/stable/bin", ".cargo/credentials.toml"),
    ],
)
def test_toolchains_in_the_home_directory(account, shim, tool, credential):
    account.write(account.home / tool / "real", "#!/bin/sh\necho works", 0o755)
    account.write(account.home / shim / "tool", f'#!/bin/sh\nexec "$HOME/{tool}/real"', 0o755)
    secret = account.write(account.home / credential, SECRET)
    account.environment["PATH"] += f":{account.home / shim}"
    assert succeeded(account.run("tool")) == "works\n"
    assert succeeded(account.run("tool", cwd=account.home)) == "works\n"
    assert account.errno_of(f"open('{secret}')") in ("ENOENT", "EACCES")
    assert account.errno_of(f"open('{account.home / shim}/tool', 'w')", *CODING) == "EROFS"
    assert account.errno_of(f"open('{secret}')", "--grant", f"read:{secret}") == "OK"


def test_a_virtual_environment_outside_the_workspace(account):
    venv = account.outside / "env"
    account.shell(f"python -m venv --without-pip {venv}")
    (packages,) = venv.glob("lib/*/site-packages")
    account.write(packages / "library.py", "print('imported')")
    account.write(venv / "pip.conf", SECRET)
    assert succeeded(account.run(venv / "bin/python", "-c", "import library")) == "imported\n"
    assert (
        SECRET not in account.run(venv / "bin/python", "-c", f"print(open('{venv}/pip.conf').read())").stdout
    )


def test_links_planted_on_the_path_open_nothing(account):
    secret = account.write(account.outside / "documents/plan", SECRET, 0o755)
    (account.workspace / "bin").symlink_to(secret.parent)
    account.write(".venv/pyvenv.cfg", f"home = {secret.parent}/bin")
    (account.workspace / ".venv/lib").symlink_to(secret.parent)
    path = {"PATH": f"{account.environment['PATH']}:{account.workspace}/bin:{account.workspace}/.venv/bin"}
    assert account.errno_of(f"open('{secret}')", env=path) == "ENOENT"


@pytest.mark.parametrize("where", ["/", "/tmp", "/usr/share", "home"])
def test_unusual_workspaces(account, where):
    key = account.write(account.home / ".ssh/key", SECRET)
    script = f'touch ~/a "$TMPDIR/b"; pwd; test ! -e {key}; test -z "$(ls {account.state} 2>/dev/null)"'
    cwd = account.home if where == "home" else where
    assert succeeded(account.run("--grant", "subprocess", "sh", "-ec", script, cwd=cwd)) == f"{cwd}\n"


def test_no_litter_during_a_run_or_after_its_launcher_is_killed(account):
    account.shell("git init -q; touch .env file")

    def listing():
        return sorted(account.workspace.rglob("*"))

    before = listing()
    wrapper, run = account.start_sleeper(*CODING, "--hide", "absent")
    assert listing() == before
    wrapper.send_signal(signal.SIGKILL)
    wait_until(lambda: account.show(run["id"])["outcome"] == "lost")
    assert listing() == before


def test_a_nested_sandbox_gets_a_hint(account, needs):
    needs("bwrap")
    nested = [shutil.which("bwrap"), "--unshare-user", "--ro-bind", "/", "/", "true"]
    succeeded(account.call(*nested))
    done = account.run(*CODING, *nested)
    assert done.returncode == 1
    assert "bwrap tried to build a sandbox of its own" in done.stderr
    assert [event["code"] for event in account.events("--type", "denied")] == ["nesting"]
