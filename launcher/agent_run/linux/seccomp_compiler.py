"""Compiles seccomp rules with libseccomp. That is slow to load, so the result is cached on disk."""

from __future__ import annotations

import binascii
import contextlib
import errno
import functools
import os
from collections.abc import Sequence

import msgspec

from agent_run.errors import Unenforceable
from agent_run.linux import libc
from agent_run.policy.syscalls import Rule

_COMPILER_VERSION = 1
# Too new for some distributions' libseccomp; the numbers are the same on every architecture.
_NEW_SYSCALLS = {"mount_setattr": 442, "quotactl_fd": 443, "open_tree_attr": 467}


class Filter(msgspec.Struct, frozen=True):
    program: bytes
    quiet_program: bytes  # denies at once what `program` sends to the supervisor
    explained: dict[int, str]  # those calls' names


@functools.lru_cache(maxsize=4)
def compiled_filter(rules: tuple[Rule, ...], cache_directory: str) -> Filter:
    key = msgspec.msgpack.encode([_COMPILER_VERSION, libc.MACHINE, rules])
    path = f"{cache_directory}/seccomp-{binascii.crc32(key):08x}"
    with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
        stored_key, checksum, body = msgspec.msgpack.decode(file.read(), type=tuple[bytes, int, bytes])
        if stored_key == key and checksum == binascii.crc32(body):
            return msgspec.msgpack.decode(body, type=Filter)
    compiled = compile_filter(rules)
    body = msgspec.msgpack.encode(compiled)
    # A torn or failed write costs only another compilation.
    with contextlib.suppress(OSError), open(path, "wb") as cache:
        cache.write(msgspec.msgpack.encode([key, binascii.crc32(body), body]))
    return compiled


def compile_filter(rules: Sequence[Rule]) -> Filter:
    try:
        import pyseccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise Unenforceable(
            f"libseccomp cannot be loaded ({error}). Install the package libseccomp2 (Debian, Ubuntu) "
            "or libseccomp (Fedora, Arch, Alpine)"
        ) from None

    def number(name: str) -> int:
        return int(_NEW_SYSCALLS.get(name) or pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))

    def export(explain: int) -> bytes:
        builder = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        # The rules hold for one numbering of system calls, so 32-bit and x32 calls must not get through.
        builder.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
        for rule in rules:
            action = explain if rule.verdict == "explain" else pyseccomp.ERRNO(getattr(errno, rule.verdict))
            conditions = []
            if (when := rule.when) and when.mask is None:
                conditions.append(pyseccomp.Arg(when.argument, pyseccomp.GE, when.value))
            elif when:
                conditions.append(pyseccomp.Arg(when.argument, pyseccomp.MASKED_EQ, when.mask, when.value))
            builder.add_rule(action, number(rule.syscall), *conditions)
        with open(os.memfd_create("bpf"), "w+b") as file:
            builder.export_bpf(file)
            file.seek(0)
            return file.read()

    try:
        explained = {number(rule.syscall): rule.syscall for rule in rules if rule.verdict == "explain"}
        return Filter(export(pyseccomp.NOTIFY), export(pyseccomp.ERRNO(errno.EPERM)), explained)
    except OSError as error:
        raise Unenforceable(
            f"libseccomp refused the filter ({error}). Install version 2.5 or later"
        ) from None
