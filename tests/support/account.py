"""One account with its own state directory, home and workspace, driving the installed commands."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support.installation import as_account

ENDINGS = {"user-killed", "revoked", "toggle-killed", "limit-exceeded", "lost", "crashed", "exited"}
CODING = ("--grant", "workspace_rw,subprocess")
SECRET = "dummy-secret-value"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def processes_with(marker):
    """The pids on the host, supervisors aside, whose command line holds the marker."""
    return [pid for pid, words in _command_lines() if marker.encode() in words and b"bin/agent-" not in words]


def _command_lines():
    if sys.platform == "darwin":
        for line in subprocess.check_output(["/bin/ps", "-axww", "-o", "pid=,command="]).splitlines():
            yield int(line.split()[0]), line
    else:
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                yield int(pid), Path("/proc", pid, "cmdline").read_bytes()


class Account:
    def __init__(self, uid, venv, directory):
        self.uid, self.venv, self.directory = uid, venv, directory
        self.python = str(venv / "bin/python")
        self.home, self.state = directory / "home", directory / "state"
        self.workspace, self.outside = self.home / "project", directory / "outside"
        self.marker = f"marker-{os.urandom(6).hex()}"
        self.prefix = []
        self.environment = {
            "PATH": f"{venv}/bin:/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "AGENT_RUN_HOME": str(self.state),
        }
        self._started = []
        self.workspace.mkdir(parents=True)
        self.outside.mkdir()
        self.own()

    def own(self):
        """Give the account whatever the test has made for it."""
        if self.uid != os.geteuid():
            subprocess.run(["chown", "-hR", f"{self.uid}:{self.uid}", self.directory], capture_output=True)

    def write(self, path, content="", mode=0o644):
        path = self.workspace / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        path.chmod(mode)
        self.own()
        return path

    def spawn(self, *command, env=None, **options):
        """Any program, outside a run."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        defaults = {"cwd": self.workspace, "text": True, "start_new_session": True} | pipes
        process = subprocess.Popen(
            [*self.prefix, *command],
            env=self.environment | (env or {}),
            **defaults | options,
            **as_account(self.uid),
        )
        self._started.append(process)
        return process

    def call(self, *command, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.spawn(*command, **options)
        stdout, stderr = process.communicate(input, timeout=120)
        self._started.remove(process)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def shell(self, script):
        return succeeded(self.call("sh", "-ec", script))

    def run(self, *arguments, **options):
        return self.call("agent-run", *arguments, **options)

    def run_python(self, code, *arguments, **options):
        return self.run(*arguments, "--", "python", "-c", textwrap.dedent(code), **options)

    def run_shell(self, script, *arguments, **options):
        return self.run(*CODING, *arguments, "--", "sh", "-ec", script, **options)

    def errno_of(self, statement, *arguments, **options):
        """The name of the errno with which the statement fails inside a run, or OK."""
        code = "import errno, fcntl, os, socket, termios\ntry:\n{}\nexcept OSError as e:\n"
        code += "    print(errno.errorcode[e.errno])\nelse:\n    print('OK')"
        body = textwrap.indent(textwrap.dedent(statement), "    ")
        return succeeded(self.run_python(code.format(body), *arguments, **options)).strip()

    def start(self, *arguments, **options):
        """A foreground run whose command prints a line once it is up. Returns the wrapper and the run."""
        wrapper = self.spawn("agent-run", *arguments, **options)
        assert wrapper.stdout.readline(), wrapper.stderr.read()
        (run,) = [run for run in self.ps() if run["supervisor_pid"] == wrapper.pid]
        return wrapper, run

    def start_sleeper(self, *arguments, **options):
        return self.start(*arguments, "--", "sh", "-c", "echo up; exec sleep 100", **options)

    def detach(self, *arguments):
        return succeeded(self.run("--detach", *arguments)).strip()

    def start_caller(self, code, **options):
        program = self.write(self.outside / f"caller{len(self._started)}.py", caller_source(code))
        return self.spawn("python", "-Werror", program, env={"MARKER": self.marker}, **options)

    def check(self, code):
        """Run a caller of the Python API as this account. Its own assertions are the test."""
        caller = self.start_caller(code)
        stdout, stderr = caller.communicate(timeout=200)
        said = [line for line in stderr.splitlines() if " backend lacks " not in line]
        assert (caller.returncode, said) == (0, []), stderr
        return stdout

    def ctl(self, *arguments, **options):
        return self.call("agent-ctl", *arguments, **options)

    def ctl_json(self, *arguments):
        return json.loads(succeeded(self.ctl(*arguments, "--json")))

    def ps(self, *arguments):
        return self.ctl_json("ps", *arguments)

    def show(self, run):
        return self.ctl_json("show", run)

    def events(self, *arguments):
        return [json.loads(line) for line in succeeded(self.ctl("events", "--json", *arguments)).splitlines()]

    def types(self, *arguments):
        return [event["type"] for event in self.events(*arguments)]

    def state_file(self, pattern):
        (path,) = self.state.glob(f"v1/*/{pattern}")
        return path

    def close(self):
        self.prefix = []
        for process in self._started:
            if process.poll() is None:
                process.send_signal(signal.SIGKILL)
            process.communicate()
        if any(self.state.glob("v1/*/live/*.run")):
            self.ctl("kill", "--all")
            self.ctl("gc")


def succeeded(done):
    assert done.returncode == 0, (done.returncode, done.stdout, done.stderr)
    return done.stdout


def refusal(done, status=125):
    """The one line that a refused command prints."""
    assert done.returncode == status, (done.returncode, done.stdout, done.stderr)
    (line,) = done.stderr.splitlines()
    assert line.startswith(("agent-run: ", "agent-ctl: ")) and "AGENT_RUN_DEBUG" not in line, line
    return line


def caller_source(code):
    """A program that uses the Python API."""
    return f"{_CALLER_PRELUDE}\n{textwrap.dedent(code)}"


_CALLER_PRELUDE = """
import asyncio, errno, json, os, signal, subprocess, sys, threading, time
from pathlib import Path
import agent_run, pytest

MARKER = os.environ["MARKER"]
SLEEPER = f"python -IS -c 'import time; time.sleep(60)' {MARKER}"

def alive(marker=MARKER):
    search = ["grep", "-lsaxzFf-", *(f"/proc/{pid}/cmdline" for pid in os.listdir("/proc") if pid.isdigit())]
    return len(subprocess.run(search, input=marker.encode(), capture_output=True).stdout.split())

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def ctl(*words):
    return subprocess.run(["agent-ctl", *words], check=True, capture_output=True).stdout
"""
