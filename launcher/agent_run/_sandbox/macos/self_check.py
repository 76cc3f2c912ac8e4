"""Init's end of a process that has been started through sandbox-exec, and is not trusted to be confined.

It gets its gate, and so a command, only once it has been denied things, and a sweep is seen to find it.
"""

from __future__ import annotations

import fcntl
import os
import stat

from agent_run._sandbox.macos.member_scan import MEMBER, OUTSIDER
from agent_run._sandbox.macos.sweep import Sweep, command_marker
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.command import has_own_terminal
from agent_run._sandbox.posix.starting import bare_arguments, start_python
from agent_run.errors import describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Confinement(TypedDict):
        profile: str
        parameters: dict[str, str]
        stream_files: list[str]  # init fills them in
        marker: str
        supervisor: int
        file_limits: tuple[int, int]
        closed_directory: str  # one that exists, and that no profile opens
        subprocess: bool


SANDBOX_EXEC = "/usr/bin/sandbox-exec"
_F_GETPATH, _MAXPATHLEN = 50, 1024
_FIX = "Use a Linux machine, and report this with the output of sw_vers"


def files_behind(streams: list[int]) -> list[str]:
    """The paths of the files and named pipes to which the caller has redirected the command's streams."""
    found = []
    for stream in streams:
        try:
            if not stat.S_ISDIR(os.fstat(stream).st_mode):
                found.append(
                    os.fsdecode(fcntl.fcntl(stream, _F_GETPATH, bytes(_MAXPATHLEN)).partition(b"\0")[0])
                )
        except OSError:  # a pipe or a socket, about which Seatbelt is not asked
            continue
    return list(dict.fromkeys(found))


def sandbox_exec(confinement: Confinement, number: int, terminal: str) -> list[str]:
    marker = confinement["marker"]
    own = {"RUN_MARKER": marker, "COMMAND_MARKER": command_marker(marker, number), "TERMINAL": terminal}
    streams = {f"STREAM_{index}": path for index, path in enumerate(confinement["stream_files"])}
    # Even fstat is judged by the file's path, and node and Python exit if it fails on a standard stream.
    rules = "".join(f'(allow file-read-metadata (literal (param "{name}")))\n' for name in streams)
    parameters = confinement["parameters"] | own | streams
    definitions = [word for name, value in parameters.items() for word in ("-D", f"{name}={value}")]
    return [SANDBOX_EXEC, "-p", confinement["profile"] + rules, *definitions]


class UnverifiedProcess:
    def __init__(self, spec: wire.SandboxSpec, number: int, terminal: int | None) -> None:
        """Nothing that an agent chose is in its arguments or its environment: sandbox-exec is unconfined."""
        confinement: Confinement = spec["confinement"]
        self._spec, self._marker, self._number = spec, confinement["marker"], number
        prefix = sandbox_exec(confinement, number, os.devnull if terminal is None else os.ttyname(terminal))
        self.channel, theirs = wire.channel_pair()
        self._errors = -1
        try:
            with wire.closing([theirs]) as opened:
                self._errors, errors = os.pipe()
                opened.append(errors)
                arguments = ["-B", *bare_arguments("agent_run._sandbox.macos.confined")]
                is_job = not has_own_terminal(spec, terminal)
                self.pid = start_python(
                    arguments, theirs, prefix=prefix, errors=errors, as_new=True, in_our_session=is_job
                )
        except OSError:
            self.close()
            raise
        os.set_blocking(self._errors, False)
        self.channel.send_value((confinement["closed_directory"], confinement["subprocess"], spec["network"]))

    def hear(self) -> tuple[bool, str | None]:
        """Whether it has spoken, and what is wrong with it if so."""
        word, detail, _ = self.channel.receive()
        if not word:
            return False, None
        if word != "denied":
            return True, f"the self-check found that the profile does not deny {detail}. {_FIX}"
        try:
            is_found = self._is_found()
        except OSError as error:
            return True, f"the self-check could not list processes: {describe(error)}. {_FIX}"
        mismatch = f"the self-check found that the marker does not match, so no stop would work. {_FIX}"
        return True, None if is_found else mismatch

    def _is_found(self) -> bool:
        """By the run's marker and its command's, and not by another command's."""
        sweep = Sweep(self._marker)
        sweep.signal(0)
        own, other = (Sweep(command_marker(self._marker, number)) for number in (self._number, -1))
        is_member = self.pid in sweep.members and own.examine(self.pid) == MEMBER
        return is_member and other.examine(self.pid) == OUTSIDER

    def admit(self, gate: int, terminal: int | None) -> None:
        """It hangs up once it has them."""
        spec = self._spec | {"mounts": (), "confinement": self._spec["confinement"]["file_limits"]}
        self.channel.send_value(spec, [gate] if terminal is None else [gate, terminal])

    def last_words(self, status: int) -> str:
        """Why it exited without having spoken."""
        try:
            lines = os.read(self._errors, 1 << 16).decode(errors="replace").strip().splitlines()
        except BlockingIOError:
            lines = []
        said = " ".join(lines if len(lines) < 3 else [lines[0], lines[-1]])[:600] or "it gave no reason"
        code = os.waitstatus_to_exitcode(status)
        return f"sandbox-exec ended with status {code}: {said}. See the profile with --dry-run"

    def close(self) -> None:
        self.channel.close()
        if self._errors >= 0:
            os.close(self._errors)
        self._errors = -1
