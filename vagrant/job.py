#!/usr/bin/python3
"""Runs inside the guest: mount the payload, run the command, report its status to the host."""

import fcntl
import json
import os
import select
import shutil
import subprocess
import termios
import tty
from pathlib import Path
from typing import BinaryIO

# In the order in which runner/machine.py attaches them.
PAYLOAD_DISK, SWAP_DISK, JOB_DISK = "/dev/vda", "/dev/vdb", "/dev/vdc"
OUTPUT_PORT, STATUS_PORT = "/dev/ttyS1", "/dev/ttyS2"
JOB = Path("/mnt/job")


def prepare(user: str) -> None:
    subprocess.run(["mkswap", "--quiet", SWAP_DISK], check=True)
    subprocess.run(["swapon", SWAP_DISK], check=True)
    subprocess.run(["mount", "--mkdir", "-t", "ext4", PAYLOAD_DISK, "/payload"], check=True)
    shutil.rmtree("/payload/lost+found")
    subprocess.run(["chown", "-R", f"{user}:", "/payload"], check=True)
    subprocess.run(["chmod", "-R", "u+rwX", "/payload"], check=True)


def open_port(path: str) -> BinaryIO:
    fd = os.open(path, os.O_WRONLY | os.O_NOCTTY)
    tty.setraw(fd)
    return open(fd, "wb")


def send(port: BinaryIO, data: bytes) -> None:
    port.write(data)
    port.flush()
    termios.tcdrain(port)  # Power-off does not wait for the UART.


def run(host: str, user: str, command: list[str], output: BinaryIO) -> int:
    reader, writer = os.pipe()
    shutil.chown(f"/proc/self/fd/{writer}", user)  # Or the command could not open /dev/stdout.
    login = subprocess.Popen(
        ["sh", JOB / "enter.sh", host, user, *command],
        stdin=subprocess.DEVNULL,
        stdout=writer,
        stderr=writer,
    )
    # Wait for the exit, not for end of file: a leftover process may hold the pipe for ever.
    exited = os.pidfd_open(login.pid)
    while True:
        ready, _, _ = select.select([reader, exited], [], [])
        if reader in ready:
            send(output, os.read(reader, fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ)))
        if exited in ready:
            status = login.wait()
            return status if status >= 0 else 128 - status


def main() -> None:
    subprocess.run(["modprobe", "--all", "virtio_pci", "virtio_blk"], check=True)
    JOB.mkdir()
    subprocess.run(["tar", "-xf", JOB_DISK, "-C", JOB], check=True)
    job = json.loads((JOB / "job.json").read_bytes())
    prepare(job["user"])
    with open_port(OUTPUT_PORT) as output, open_port(STATUS_PORT) as status:
        send(status, b"started\n")
        send(status, b"exit %d\n" % run(job["host"], job["user"], job["command"], output))


if __name__ == "__main__":
    main()
