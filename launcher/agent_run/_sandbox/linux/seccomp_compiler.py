"""Compiles seccomp rules with libseccomp. That is slow to load, so the result is cached on disk."""

import binascii
import contextlib
import errno
import functools
from collections.abc import Sequence

import msgspec

from agent_run._policy.syscalls import Rule
from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix import portable
from agent_run.errors import Unenforceable

_COMPILER_VERSION = 3
# Too new for some distributions' libseccomp; the numbers are the same on every architecture.
_NEW_SYSCALLS = {"mount_setattr": 442, "quotactl_fd": 443, "fchmodat2": 452, "open_tree_attr": 467}
FOR_INIT = ("explain", "broker", "trace")


class Filter(msgspec.Struct, frozen=True):
    program: bytes
    quiet_program: bytes  # denies at once what `program` sends to init
    names: dict[int, str]  # of those calls
    conditions: dict[str, list[list[tuple[int, int | None, int]]]]  # under which it sends each


@functools.lru_cache(maxsize=8)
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
        if name.isdigit():
            return int(name)
        return int(_NEW_SYSCALLS.get(name) or pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))

    def export(for_init: int) -> bytes:
        builder = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        # The rules hold for one numbering of system calls, so 32-bit and x32 calls must not get through.
        builder.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
        for rule in rules:
            action = for_init if rule.verdict in FOR_INIT else pyseccomp.ERRNO(getattr(errno, rule.verdict))
            conditions = [
                pyseccomp.Arg(when.argument, pyseccomp.GE, when.value)
                if when.mask is None
                else pyseccomp.Arg(when.argument, pyseccomp.MASKED_EQ, when.mask, when.value)
                for when in rule.when
            ]
            builder.add_rule(action, number(rule.syscall), *conditions)
        with open(portable.memfd_create("bpf"), "w+b") as file:
            builder.export_bpf(file)
            file.seek(0)
            return file.read()

    conditions: dict[str, list[list[tuple[int, int | None, int]]]] = {}
    for rule in (rule for rule in rules if rule.verdict in FOR_INIT):
        conditions.setdefault(rule.syscall, []).append([(c.argument, c.mask, c.value) for c in rule.when])
    try:
        names = {number(name): name for name in conditions}
        return Filter(export(pyseccomp.NOTIFY), export(pyseccomp.ERRNO(errno.EPERM)), names, conditions)
    except OSError as error:
        raise Unenforceable(f"libseccomp refused the filter ({error}). Install 2.5 or later") from None
