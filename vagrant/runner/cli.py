"""The command line."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

from runner import host, image, machine, watch

# The same as timeout(1).
TIMED_OUT, FAILED = 124, 125

BUILD = """Build the Debian 12 image from this host's apt sources, unless it is cached, and print its folder.
Building needs root and the packages in host-packages.txt. Images stay in
${XDG_CACHE_HOME:-~/.cache}/agent-run-guest until you delete them."""

RUN = f"""Run COMMAND in /payload, a writable copy of DIR, after a real login to a fresh guest: 2 emulated
CPUs, 2 GB of memory, 256 MB of swap, no network. Its stdout and stderr go to stdout, its stdin is empty, and
no file comes back. The exit status is the command's, or {TIMED_OUT} on a timeout, or {FAILED} if the build
or the guest failed; those two come with an explanation on stderr."""


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")


def _folder(text: str) -> Path:
    if not text or not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="guest", description="Run tests in a throwaway QEMU guest.")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("build", help="build the image unless it is cached", description=BUILD)
    run = actions.add_parser("run", help="run a command in a fresh guest", description=RUN)
    default = "default: %(default)s"
    run.add_argument("--kernel", choices=machine.KERNELS, default="6.12", help=default)
    run.add_argument("--cgroups", choices=machine.CGROUP_MODES, default="v2", help=default)
    run.add_argument("--user", choices=machine.USERS, default="tester", help=default)
    run.add_argument(
        "--timeout", type=_seconds, default=900, metavar="SECONDS", help=f"not counting the boot; {default}"
    )
    run.add_argument("--payload", type=_folder, required=True, metavar="DIR", help="copied to /payload")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="no shell reads it")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    # Unwind on a signal, so that QEMU and the scratch disks go too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    host.search_sbin()
    try:
        if args.action == "build":
            print(image.ensure())
            return 0
        # REMAINDER keeps a "--" inside the command, but also the one before it.
        if args.command[:1] != ["--"] or len(args.command) == 1:
            parser.error("run needs a command. End with: -- COMMAND...")
        host.require("mke2fs", "qemu-system-x86_64", "setpriv")
        job = machine.Job(args.kernel, args.cgroups, args.user, args.timeout, args.payload, args.command[1:])
        return watch.run(job, image.ensure())
    except (host.GuestError, OSError, subprocess.CalledProcessError) as error:
        print(f"guest: {error}", file=sys.stderr)
        return TIMED_OUT if isinstance(error, watch.CommandTimeoutError) else FAILED
