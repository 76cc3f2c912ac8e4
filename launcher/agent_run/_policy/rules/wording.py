"""What a person is told about a request. All of it came from an agent, so it is made plain text."""

from agent_run._policy.rules import parsing
from agent_run._policy.rules.judging import Match, Verdict
from agent_run._policy.rules.reading import Request, Unclear
from agent_run._text import printable, shorten

MAX_DETAIL = 1000  # the ledger's limit
_MAX_HEADLINE = 700


def denial(match: Match, request: Request) -> str:
    what = shorten(_headline(request, match.things), 300)
    if not match.number:
        return f"no rule on {parsing.owner(match.rules)} allows {what}"
    return f"{match.title} ({shorten(parsing.spell(match.rule), 200)}) denies {what}"


def detail(verdict: Verdict, request: Request, body_start: bytes) -> str:
    """A person must see all that they are asked to approve, so only the query and the body are cut short."""
    asked = [thing for match in verdict.asking for thing in match.things]
    if asked and len(_headline(request, tuple(asked))) > _MAX_HEADLINE:
        raise Unclear("it needs approval for more than can be shown. Send fewer things at once", 413)
    if verdict.asking and len(_headline(request, ())) > _MAX_HEADLINE:
        raise Unclear("it needs approval, and its path is too long to be shown", 414)
    things = (*asked, *(thing for match in verdict.effects for thing in match.things))
    query = request.target.partition("?")[2]
    parts = [_headline(request, things), f"?{query}" if query else "", _as_text(body_start)]
    if len(whole := " ".join(filter(None, parts))) <= MAX_DETAIL and len(body_start) < MAX_DETAIL:
        return whole
    # Before what the agent wrote, which could be padded to look complete.
    note = "[only its start is shown]" * bool(verdict.asking)
    parts[1:2] = [note, shorten(parts[1], 150 if body_start else MAX_DETAIL)]
    return shorten(" ".join(filter(None, parts)), MAX_DETAIL)


def _headline(request: Request, things: tuple[str, ...]) -> str:
    found = f" ({', '.join(dict.fromkeys(things))})" if things else ""
    return printable(f"{request.method} {request.path or '/'}{found}")


def _as_text(data: bytes) -> str:
    """Up to where it turns out to be binary, as a push does."""
    text, nul, _ = data.decode(errors="backslashreplace").partition("\0")
    return printable(text) + "..." * bool(nul)
