"""What a git push asks for. Its body starts with one line for each ref, as gitprotocol-pack(5) says."""

import re

from agent_run._policy.rules.reading import Request, Unclear

MAX_COMMAND_BYTES = 256 << 10
_FLUSH = b"0000"
_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_COMMAND = re.compile(_ID + b" " + _ID + rb" (refs/(?![^\0]*(?:\.\.|//))[^\0-\x20\x7f]+)(?:\0[ -~]*)?\n?")
_SHALLOW = re.compile(b"shallow " + _ID + b"\n?")


def is_push(request: Request) -> bool:
    return request.method == "POST" and request.path.lower().endswith("/git-receive-pack")


def is_probe(request: Request) -> bool:
    """Before a large push, git sends an empty one, to see whether its login is accepted."""
    return is_push(request) and request.body_start(len(_FLUSH) + 1) == _FLUSH


def changes_in(request: Request) -> list[str]:
    """Such as create:refs/heads/topic. The server refuses a line whose old id is not the ref's."""
    if not is_push(request):
        return []
    data, at, found = request.body_start(MAX_COMMAND_BYTES), 0, []
    while (size := data[at : at + 4]) != _FLUSH:
        end = at + int(size, 16) if re.fullmatch(b"[0-9a-f]{4}", size) else at + 4
        if end > MAX_COMMAND_BYTES:
            raise Unclear("it pushes too many refs to be checked. Push fewer at once", 413)
        line, at = data[at + 4 : end], end
        if command := _COMMAND.fullmatch(line):
            old, new, ref = command.groups()
            kind = "delete" if not new.strip(b"0") else "update" if old.strip(b"0") else "create"
            found.append(f"{kind}:{ref.decode(errors='backslashreplace')}")
        elif not _SHALLOW.fullmatch(line):
            raise Unclear("it is a signed push, or a malformed one")
    return found
