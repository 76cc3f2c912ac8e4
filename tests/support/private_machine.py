"""Mount and PID namespaces with an /etc and a /var/lib of their own, which keep tests from the real ones."""

import contextlib
import os
import subprocess
from pathlib import Path

from support.account import Account

_SET_UP = """
    mkdir "$0/etc" && cp -a /etc/. "$0/etc" && rm -rf "$0/etc/agent-run" && mount --bind "$0/etc" /etc
    mount -t tmpfs -o mode=755 tmpfs /var/lib
    echo ready
    exec python3 -c 'import signal, time; signal.signal(signal.SIGCHLD, signal.SIG_IGN); time.sleep(600)'
"""


class PrivateMachine:
    def __init__(self, beside):
        self._beside, self._accounts = beside, []
        beside.directory.chmod(0o755)
        unshare = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        command = [*unshare, "sh", "-ec", _SET_UP, beside.directory]
        self._holder = subprocess.Popen(command, stdout=subprocess.PIPE, env=beside.environment)
        assert self._holder.stdout.readline() == b"ready\n"
        pid = self._holder.pid
        self.init = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        assert not os.path.samefile(f"/proc/{self.init}/root/var/lib", "/var/lib")
        self.root = self.account(0)

    def path(self, name):
        return Path(f"/proc/{self.init}/root{name}")

    def account(self, uid, capability=None):
        directory = self._beside.directory / f"account{len(self._accounts)}"
        self._accounts.append(account := _Inside(self, uid, self._beside.venv, directory, capability))
        return account

    def write_policy(self, content):
        self.path("/etc/agent-run").mkdir(exist_ok=True)
        path = self.path("/etc/agent-run/policy.toml")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o644)
        return path

    def close(self):
        with contextlib.suppress(Exception):  # so that the runs' cgroups are removed
            self.root.ctl("off", "--all-accounts")
        self._holder.kill()
        self._holder.communicate()
        for account in self._accounts:
            for process in account._started:
                process.kill()
                process.communicate()


class _Inside(Account):
    def __init__(self, machine, uid, venv, directory, capability):
        super().__init__(uid, venv, directory)
        self._enter = ["nsenter", "--target", str(machine.init), "--mount", "--pid"]
        self._keep = [f"--{kind}-caps=+{capability}" for kind in ("inh", "ambient") if capability]

    def spawn(self, *command, env=None, cwd=None, **options):
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups", *self._keep]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*self._enter, *become, "env", "-C", cwd or self.workspace, *self.prefix, *command],
            env=self.environment | (env or {}),
            **{"text": True, "start_new_session": True} | pipes | options,
        )
        self._started.append(process)
        return process

    def start_sleeper(self, *arguments):
        """Its command line holds the account's marker."""
        wrapper = self.spawn("agent-run", *arguments, "--", "python", "-c", _SLEEP, self.marker)
        assert wrapper.stdout.readline(), wrapper.stderr.read()
        return wrapper


_SLEEP = "import time; print('up', flush=True); time.sleep(100)"
