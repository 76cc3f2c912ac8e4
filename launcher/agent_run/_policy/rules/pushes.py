"""What a git push asks for. Its body starts with one line for each ref, as gitprotocol-pack(5) says."""

import re

from agent_run._policy.rules.reading import Request, Unclear

MAX_COMMAND_BYTES = 256 << 10
SERVICE = "/git-receive-pack"
REPORT_TYPE = b"application/x-git-receive-pack-result"
_FLUSH = b"0000"
_MAX_LINE_BYTES = 65_000
_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_COMMAND = re.compile(_ID + b" " + _ID + rb" (refs/(?![^\0]*(?:\.\.|//))[^\0-\x20\x7f]+)(?:\0([ -~]*))?\n?")
_SHALLOW = re.compile(b"shallow " + _ID + b"\n?")


def is_push(request: Request) -> bool:
    return request.method == "POST" and request.path.lower().endswith(SERVICE)


def is_probe(request: Request) -> bool:
    """Before a large push, git sends an empty one, to see whether its login is accepted."""
    return is_push(request) and "?" not in request.target and request.body_start(len(_FLUSH) + 1) == _FLUSH


def changes_in(request: Request) -> list[str]:
    """Such as create:refs/heads/topic. The server refuses a line whose old id is not the ref's."""
    found = []
    for old, new, ref, _ in _commands(request):
        kind = "delete" if not new.strip(b"0") else "update" if old.strip(b"0") else "create"
        found.append(f"{kind}:{ref.decode(errors='backslashreplace')}")
    return found


def rejection(request: Request, reason: str) -> bytes | None:
    """The report with which a server turns a push down. None unless this is a push that asks for one."""
    try:
        commands = _commands(request)
    except Unclear:
        return None
    capabilities = commands[0][3].split() if commands else []
    if not {b"report-status", b"report-status-v2"} & {*capabilities}:
        return None
    lines = [b"unpack ok\n", *(b"ng %s %s\n" % (ref, reason.encode()) for _, _, ref, _ in commands)]
    if any(len(line) > _MAX_LINE_BYTES for line in lines):
        return None
    report = [*map(_packet, lines), _FLUSH]
    if b"side-band-64k" in capabilities:
        report = [*(_packet(b"\1" + packet) for packet in report), _FLUSH]
    return b"".join(report)


def _packet(data: bytes) -> bytes:
    return b"%04x%s" % (len(data) + 4, data)


def _commands(request: Request) -> list[tuple[bytes, ...]]:
    """Each one's old id, new id, ref and capabilities."""
    if not is_push(request):
        return []
    if "?" in request.target:  # an API whose path ends so could take its arguments from there
        raise Unclear("it is a push with a query, which git never sends")
    data, at, found = request.body_start(MAX_COMMAND_BYTES), 0, []
    while (size := data[at : at + 4]) != _FLUSH:
        end = at + int(size, 16) if re.fullmatch(b"[0-9a-f]{4}", size) else at + 4
        if end > MAX_COMMAND_BYTES:
            raise Unclear("it pushes too many refs to be checked. Push fewer at once", 413)
        line, at = data[at + 4 : end], end
        if command := _COMMAND.fullmatch(line):
            found.append(command.groups(b""))
        elif not _SHALLOW.fullmatch(line):
            raise Unclear("it is a signed push, or a malformed one")
    return found
