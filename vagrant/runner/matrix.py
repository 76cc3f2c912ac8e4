"""One command on several hosts, each through a `guest run` of its own."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from runner import catalog, host, watch


class _Guest:
    def __init__(self, name: str, arguments: list[str], log: Path) -> None:
        self.name, self.log, self.began = name, log, time.monotonic()
        command = [sys.executable, str(catalog.SOURCES / "guest"), "run", "--host", name, *arguments]
        with log.open("wb") as output:
            self.process = subprocess.Popen([*host.DIE_WITH_PARENT, *command], stdout=output, stderr=output)

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()

    def report(self) -> str:
        """Print the whole output, so that hosts do not interleave, and return the summary."""
        seconds = time.monotonic() - self.began
        output = self.log.read_text(errors="replace").rstrip()
        print(f"##### {self.name}\n{output}\n", flush=True)
        status = self.process.returncode
        verdict = f"FAILED ({status})" if status else "ok"
        last_line = output.rpartition("\n")[2]
        return f"{self.name:<18} {verdict:<12} {seconds:4.0f} s  {last_line}"


def run(arguments_by_host: dict[str, list[str]], jobs: int) -> int:
    """Run every host, whatever happens on the others. Return 1 if any failed."""
    waiting = list(arguments_by_host)
    running: list[_Guest] = []
    summaries: dict[str, str] = {}
    failed = False
    with ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agent-run-guest-")))
        while waiting or running:
            while waiting and len(running) < jobs:
                name = waiting.pop(0)
                print(f"guest: starting {name}", file=sys.stderr)
                running.append(_Guest(name, arguments_by_host[name], logs / name))
                stack.callback(running[-1].close)
            time.sleep(watch.POLL_SECONDS)
            for guest in [guest for guest in running if guest.process.poll() is not None]:
                running.remove(guest)
                summaries[guest.name] = guest.report()
                failed |= guest.process.returncode != 0
    print(*(summaries[name] for name in arguments_by_host), sep="\n")
    return int(failed)
