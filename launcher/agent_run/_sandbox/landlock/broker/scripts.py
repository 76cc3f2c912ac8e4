"""Follows a script's #! line, since the kernel would look for the interpreter in the host's /tmp."""

from __future__ import annotations

import os
import stat

from agent_run._sandbox.landlock.broker.call import name_of
from agent_run._sandbox.landlock.broker.path_view import PathView, Place
from agent_run._sandbox.linux import libc
from agent_run._sandbox.posix.wire import closing

_LINE_BYTES = 256
_MAX_INTERPRETERS = 4


def interpreted(view: PathView, thread: int, script: Place, name: bytes) -> tuple[Place, list[bytes]]:
    """The program to execute and, for a script, the words that replace its first argument."""
    program, words, is_displaced = script, [name], False
    for _ in range(_MAX_INTERPRETERS):
        line = _first_line(view, program, is_confined=thread == os.getpid())
        found = view.locate(thread, libc.AT_FDCWD, line[0], follow=True) if line else None
        if found is None:
            break
        program, words, is_displaced = found, line + words, is_displaced or found.is_displaced
    if program is script:
        return script, []
    return Place(program.seen, program.real, is_displaced=is_displaced), words


def _first_line(view: PathView, script: Place, *, is_confined: bool) -> list[bytes]:
    """The interpreter, and perhaps one argument. Init reads only what the run could write."""
    if not (script.is_plain and view.is_writable(script.real)):
        return []
    try:
        # A command's process has no openat2, and needs none, as Landlock checks what it opens.
        handle = os.open(script.real, os.O_PATH) if is_confined else libc.open_path(os.fsdecode(script.real))
        with closing([handle]):
            if not (stat.S_ISREG(os.fstat(handle).st_mode) and os.access(name_of(handle), os.X_OK)):
                return []
            with closing([os.open(name_of(handle), os.O_RDONLY | os.O_NONBLOCK)]) as (file,):
                start = os.read(file, _LINE_BYTES)
    except OSError:
        return []
    line = start.partition(b"\n")[0].partition(b"\0")[0]
    if not line.startswith(b"#!") or len(line) == _LINE_BYTES:
        return []
    line = line[2:].strip(b" \t")
    interpreter = line.replace(b"\t", b" ").partition(b" ")[0]
    return [word for word in (interpreter, line[len(interpreter) :].lstrip(b" \t")) if word]
