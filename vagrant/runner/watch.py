"""Boot a guest, stream its output, and decide how the job ended."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from runner import host, machine

BOOT_SECONDS = 300
POLL_SECONDS = 0.1


class CommandTimeoutError(host.GuestError):
    """The command started, and was still running at its deadline."""


def run(job: machine.Job, image: Path, screen: BinaryIO) -> int:
    """Return the status that the guest reported. Every other ending raises."""
    with tempfile.TemporaryDirectory(prefix="agent-run-guest-") as folder:
        scratch = Path(folder)
        command = [*host.DIE_WITH_PARENT, *machine.prepare(job, image, scratch)]
        with subprocess.Popen(command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=sys.stderr) as qemu:
            try:
                return _watch(qemu, scratch, job.timeout, screen)
            finally:
                qemu.kill()


def _watch(qemu: subprocess.Popen[bytes], scratch: Path, timeout: float, screen: BinaryIO) -> int:
    started = False
    deadline = time.monotonic() + BOOT_SECONDS
    with (scratch / machine.OUTPUT).open("rb") as output:
        while True:
            # Read in the reverse of the order in which things happen, so that no last word is missed.
            stopped = qemu.poll() is not None
            status = (scratch / machine.STATUS).read_bytes()
            screen.write(output.read())
            screen.flush()

            if reported := re.fullmatch(rb"started\nexit (\d+)\n", status):
                return int(reported[1])
            if not started and status.startswith(b"started\n"):
                started = True
                deadline = time.monotonic() + timeout
            if stopped or time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)

    console = f"The guest's console ends:\n{host.tail(scratch / machine.CONSOLE)}"
    if stopped:
        event = "reported a status" if started else "started"
        raise host.GuestError(f"QEMU exited ({qemu.returncode}) before the command {event}. {console}")
    if started:
        raise CommandTimeoutError(f"the command still ran after {timeout:g} s. Raise --timeout. {console}")
    raise host.GuestError(f"the guest did not boot within {BOOT_SECONDS} s. {console}")
