"""What to tell the user when a sandbox could not be built, or its command could not be started."""

from __future__ import annotations

import errno
import os

from agent_run import errors
from agent_run._policy.grants import PLAIN
from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.plan import Plan
from agent_run._sandbox.posix import wire
from agent_run._state import slots
from agent_run._text import quoted


def launch_failure(code: str, reason: str, exit_status: int = errors.LAUNCHER_FAILED) -> Cause:
    return Cause("crashed", code, slots.clip(reason), exit_status)


def build_failure(word: str, detail: str, plan: Plan) -> Cause:
    if word == "no-entry":
        reason = f"the mode of {plan.cwd}, or of a directory above it, keeps the run out"
        fix = "Launch as that directory's owner, in a container with: docker run --user UID:GID"
        return launch_failure("policy", f"{reason}, and no run has root's privileges. {fix}")
    if word == "unguarded":
        reason = f"the run was ended, as its hidden and protected files could not be kept so ({detail})"
        return launch_failure("launcher-failed", f"{reason}. Launch it again")
    fix = "See the plan with --dry-run, and what this host allows with: agent-ctl doctor"
    if detail.endswith((os.strerror(errno.EMFILE), os.strerror(errno.ETOOMANYREFS))):
        fix = "Raise `ulimit -n`, or grant fewer ports of localhost"
    elif detail.endswith(os.strerror(errno.ENOSPC)):  # which is also what one mount too many gets
        fix = f"If the disk has room, hide and protect fewer paths, or raise the sysctl fs.mount-max. {fix}"
    return launch_failure("unenforceable", f"the sandbox could not be built ({detail}). {fix}")


def command_failure(step: str, number: int, spec: wire.CommandSpec | None) -> Cause:
    problem = os.strerror(number) if number in errno.errorcode else f"error {number}"
    if spec is None:
        fix = "End some of the run's processes, or raise --pids and --memory"
        return launch_failure("launcher-failed", f"no process could be started: {problem}. {fix}")
    if step == "chdir":
        reason = f"the directory {quoted(spec['cwd'])} cannot be entered in the run: {problem}"
        return launch_failure("bad-directory", reason, errors.NOT_EXECUTABLE)
    program = spec["words"][0]
    if step != "exec":
        return launch_failure("file-error", f"{quoted(program)}: {problem}", 1)
    if number in (errno.ENOENT, errno.ENOTDIR):
        fix = "Check the spelling and PATH, or add: --grant read:DIRECTORY"
        if "/" not in program and ("=" in program or " " in program):
            fix = "It is not read by a shell: use --env NAME=VALUE, or sh -c '...'"
        elif program.lower().replace("-", "_") in PLAIN:
            fix = f"For the grant, write: --grant {program}"
        reason = f"{quoted(program)}, or the interpreter on its #! line, was not found in the run. {fix}"
        return launch_failure("not-found", reason, errors.NOT_FOUND)
    fixes = {errno.ENOEXEC: "Give it a #! line", errno.E2BIG: "Pass long text as input, or in a file"}
    fix = fixes.get(number, "Check that it is a program, and its mode")
    reason = f"{quoted(program)} cannot be executed: {problem}. {fix}"
    return launch_failure("not-executable", reason, errors.NOT_EXECUTABLE)
