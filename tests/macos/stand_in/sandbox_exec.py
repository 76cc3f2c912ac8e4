"""sandbox-exec: asks the model of Seatbelt about the profile, and has Linux enforce roughly that."""

import ctypes
import errno
import os
import resource
import socket
import struct
import sys

import pyseccomp
from evaluator import Sandbox

from agent_run._sandbox.macos import kernel

_LINUX_NEEDS = ("/usr", "/lib", "/lib64", "/etc", "/proc", "/dev")
_READ, _FILES_ONLY, _ALL, _SCOPE_SIGNALS = 13, 7, (1 << 14) - 1, 2
_O_PATH, _CLONE_THREAD, _NO_NEW_PRIVS = 0o10000000, 0x10000, 38
_libc = ctypes.CDLL(None)


def _checked(number, *arguments):
    result = _libc.syscall(number, *arguments)
    assert result >= 0, number
    return result


def confine_files(model, parameters):
    ruleset = _checked(444, struct.pack("3Q", _ALL, 0, _SCOPE_SIGNALS), ctypes.c_long(24), 0)
    rights = dict.fromkeys(_LINUX_NEEDS, _READ) | {"/dev": _ALL}
    for path in (path for path in parameters.values() if path.startswith("/")):
        if model.allows("file-write-data", path=f"{path}/entry"):
            rights[path] = _ALL
        elif model.allows("file-read-data", path=f"{path}/entry"):
            rights[path] = _READ
    for path, allowed in rights.items():
        if os.path.exists(path):
            rule = struct.pack(
                "=Qi", allowed & (_ALL if os.path.isdir(path) else _FILES_ONLY), os.open(path, _O_PATH)
            )
            _checked(445, ruleset, 1, rule, 0)
    _libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0)
    _checked(446, ruleset, 0)


def confine_calls(model, has_proxy):
    calls, refusal = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.ERRNO(errno.EPERM)
    if not model.allows("process-fork"):
        calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
        calls.add_rule(refusal, "vfork")
        calls.add_rule(refusal, "clone", pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _CLONE_THREAD, 0))
    if not model.allows("network-bind", protocol="udp"):
        for family in (socket.AF_INET, socket.AF_INET6):
            datagrams = [pyseccomp.Arg(1, pyseccomp.MASKED_EQ, 0xF, socket.SOCK_DGRAM)] * has_proxy
            calls.add_rule(refusal, "socket", pyseccomp.Arg(0, pyseccomp.EQ, family), *datagrams)
    calls.load()


def main(flag, profile, *words):
    assert flag == "-p"
    if kernel.fault == "rejects-profile":
        print("sandbox-exec: unbound variable: no-such-name", file=sys.stderr)
        sys.exit(65)
    parameters = {}
    while words[0] == "-D":
        name, _, parameters[name] = words[1].partition("=")
        words = words[2:]
    model = Sandbox(profile, parameters)
    command, run = (parameters[name] for name in ("COMMAND_MARKER", "RUN_MARKER"))
    assert model.allows("mach-lookup", name=command) and model.allows("mach-lookup", name=run)
    assert not model.allows("mach-lookup", name=f"{run}.control")
    resource.setrlimit(kernel.PROFILE, (kernel.number_for(command), kernel.number_for(run) << 32))
    # Linux never refuses fstat, so the verdict is left where a test can read it.
    for path in (path for path in parameters.values() if path.endswith(".judged")):
        with open(f"{path}.verdicts", "w") as file:
            print(*(model.allows(f"file-read-{what}", path=path) for what in ("metadata", "data")), file=file)
    if kernel.fault != "denies-nothing":
        confine_calls(model, "remote ip" in profile)
        confine_files(model, parameters)
    os.execv(words[0], words)


main(*sys.argv[1:])
