"""A run to talk to while the host changes its files."""

import subprocess
from pathlib import Path

from support.account import wait_until


def init_and_keeper(run):
    supervisor = run["supervisor_pid"]
    children = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
    return tuple(map(int, children[-2:]))


def wait_for_guard(init, path):
    wait_until(lambda: f" {path} " in Path(f"/proc/{init}/mountinfo").read_text())


class Shell:
    """A run that executes each line that it is sent."""

    def __init__(self, account, *options):
        loop = 'echo up; while read -r line; do (eval "$line") 2>&1 </dev/null; echo "end $?"; done'
        self.wrapper, self.run = account.start(*options, "--", "sh", "-c", loop, stdin=subprocess.PIPE)
        self.init, self.keeper = init_and_keeper(self.run)

    def ask(self, line):
        print(line, file=self.wrapper.stdin, flush=True)
        output = ""
        while not (reply := self.wrapper.stdout.readline()).startswith("end "):
            assert reply, self.wrapper.stderr.read()
            output += reply
        return output

    def wait_for_guard(self, path):
        wait_for_guard(self.init, path)
