"""The command line."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from runner import catalog, host, image, machine, matrix, watch

# The same as timeout(1).
TIMED_OUT, FAILED = 124, 125

BUILD = """Build a host's image from this host's apt sources, unless it is cached, and print its folder.
Building needs root and the packages in host-packages.txt. Images stay in
${XDG_CACHE_HOME:-~/.cache}/agent-run-guest until you delete them."""

RUN = f"""Run COMMAND in /payload, a writable copy of DIR, after a real login to a fresh guest: emulated
CPUs, 2 GB of memory, 256 MB of swap, no network. AGENT_RUN_TEST_HOST holds the host's name. Its stdout and
stderr go to stdout, its stdin is empty, and no file comes back. The exit status is the command's, or
{TIMED_OUT} on a timeout, or {FAILED} if the build or the guest failed; those two come with an explanation on
stderr."""

MATRIX = """Do what `run` does on several hosts. Each host's output is printed when it ends, and a summary
follows. The exit status is 1 if any host failed."""


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _folder(text: str) -> Path:
    if not text or not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="guest", description="Run tests in a throwaway QEMU guest.")
    actions = parser.add_subparsers(dest="action", required=True)
    build = actions.add_parser("build", help="build an image unless it is cached", description=BUILD)
    actions.add_parser("hosts", help="list the hosts' names")
    default = "default: %(default)s"
    run = actions.add_parser("run", help="run a command in a fresh guest", description=RUN)
    for action in (build, run):
        action.add_argument("--host", choices=catalog.HOSTS, default="v2", help=default)
    several = actions.add_parser("matrix", help="run a command on several hosts", description=MATRIX)
    which = several.add_mutually_exclusive_group()
    which.add_argument(
        "--host", choices=catalog.HOSTS, action="append", help="repeatable; default: the quick hosts"
    )
    which.add_argument("--all", action="store_true", help="the slow hosts too")
    cores = len(os.sched_getaffinity(0))
    several.add_argument("--jobs", type=_count, default=min(2, cores), help=f"guests at a time; {default}")
    for action in (run, several):
        action.add_argument("--kernel", choices=catalog.KERNELS, help="instead of the host's own")
        action.add_argument("--user", choices=catalog.USERS, help="instead of the host's own")
        action.add_argument("--cpus", type=_count, default=1, help=f"in each guest; {default}")
        action.add_argument(
            "--timeout", type=_seconds, default=3600, metavar="SECONDS", help=f"after the boot; {default}"
        )
        action.add_argument(
            "--payload", type=_folder, metavar="DIR", help="becomes /payload; default: what pack.sh packs"
        )
        action.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="no shell")
    return parser


def _prepare(guest: catalog.Host, payload: Path | None, scratch: Path) -> tuple[Path, Path]:
    """Return the host's image and its payload, and make those that are missing."""
    host.require("mke2fs", f"qemu-system-{guest.machine}", "setpriv")
    payload = payload or scratch / guest.platform
    if not payload.exists():
        payload.mkdir()
        subprocess.run([catalog.SOURCES / "pack.sh", payload, guest.platform], check=True)
    return image.ensure(guest), payload


def _run(args: argparse.Namespace, scratch: Path) -> int:
    named = catalog.HOSTS[args.host]
    chosen = replace(named, kernel=args.kernel or named.kernel, user=args.user or named.user)
    disk, payload = _prepare(chosen, args.payload, scratch)
    job = machine.Job(chosen, args.cpus, args.timeout, payload, args.command[1:])
    return watch.run(job, disk, sys.stdout.buffer)


def _run_matrix(args: argparse.Namespace, scratch: Path) -> int:
    shared = ("kernel", "user", "cpus", "timeout")
    options = [f"--{name}={value}" for name in shared if (value := getattr(args, name))]
    arguments_by_host = {}
    for name in args.host or (catalog.HOSTS if args.all else catalog.QUICK_HOSTS):
        # Here, so that a build neither counts as a host's time nor fails once for each.
        _, payload = _prepare(catalog.HOSTS[name], args.payload, scratch)
        arguments_by_host[name] = [*options, f"--payload={payload}", *args.command]
    return matrix.run(arguments_by_host, args.jobs)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    # Unwind on a signal, so that QEMU and the scratch disks go too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    host.search_sbin()
    try:
        if args.action == "build":
            print(image.ensure(catalog.HOSTS[args.host]))
            return 0
        if args.action == "hosts":
            print(*catalog.HOSTS, sep="\n")
            return 0
        # REMAINDER keeps a "--" inside the command, but also the one before it.
        if args.command[:1] != ["--"] or len(args.command) == 1:
            parser.error(f"{args.action} needs a command. End with: -- COMMAND...")
        with tempfile.TemporaryDirectory(prefix="agent-run-payload-") as folder:
            return (_run if args.action == "run" else _run_matrix)(args, Path(folder))
    except (host.GuestError, OSError, subprocess.CalledProcessError) as error:
        print(f"guest: {error}", file=sys.stderr)
        return TIMED_OUT if isinstance(error, watch.CommandTimeoutError) else FAILED
