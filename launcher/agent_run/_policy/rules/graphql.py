"""The top-level fields of a GraphQL request, such as mutation.createPullRequest.

A parser of the whole language would pick one reading where servers differ, as in where a comment or a block
string ends. This takes only the tokens that all read alike, and skips whatever lies between brackets.
"""

import re
from collections.abc import Iterator

from agent_run._policy.rules import bodies
from agent_run._policy.rules.reading import Request, Unclear

MAX_DOCUMENT_LENGTH = 1 << 20
_MAX_DEPTH = 20  # of inline fragments at the top
_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_NO_LINE_ENDS = r"\x00-\x08\x0a-\x1f\x85\u2028\u2029"
_TOKEN = re.compile(
    rf"""
    (?: [ \t\n,] | \r\n | \#[^{_NO_LINE_ENDS}]*+(?=\r?\n|\Z) )*+
    (   {_NAME.pattern} | \.\.\. | [!$&():=@\[\]{{|}}]
      | -?[0-9]++(?:\.[0-9]++)?+(?:[eE][+-]?[0-9]++)?+(?![\w.])
      | \"\"\"(?:[^"\\\x00]|\\(?!["\\])|"(?!""))*+\"\"\"(?!")
      | "(?:[^"\\{_NO_LINE_ENDS}]|\\["\\/bfnrt]|\\u[0-9A-Fa-f]{{4}})*+"(?!")
      | \Z )
    """,
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]", "{": "}"}
_OPERATIONS = ("query", "mutation", "subscription")
_NOT_PLAIN = "its GraphQL is malformed, or could be read in two ways"
_SPREAD = "..."
_STORED = ("documentid", "doc_id", "queryid", "operationid")  # a server may run that in place of the text


def fields_in(request: Request) -> list[str]:
    """Those of every operation in it, whichever one it asks to have run."""
    documents = [value for name, value in request.parameters if name == "query"]
    names = [name for name, _ in request.parameters]
    if request.body_start(1):
        if documents or request.media_type != "application/json":
            raise Unclear("GraphQL goes either in the URL, or in a body of the type application/json")
        for item in bodies.items(bodies.json_of(request)):
            members = bodies.members(item, ["query", *_STORED])
            query = members.pop("query", None)
            names += [name for name, value in members.items() if bodies.first_byte(value) != b"n"]  # null
            documents.append("" if query is None else bodies.text(query, "query") or "")
    if any(name in _STORED for name in names):
        raise Unclear("it names a stored GraphQL query, which cannot be checked")
    if sum(map(len, documents)) > MAX_DOCUMENT_LENGTH:
        raise Unclear(f"its GraphQL is over the limit of {MAX_DOCUMENT_LENGTH >> 20} MiB", 413)
    if not documents and (request.method == "POST" or request.parameters):
        raise Unclear("it has no GraphQL query to be checked")
    return [field for document in documents for field in top_fields(document)]


def top_fields(document: str) -> list[str]:
    parser = _Parser(document)
    operations: dict[str, list[str]] = {}
    fragments: dict[str, list[str]] = {}
    while parser.token:
        kind = "query" if parser.token == "{" else parser.name()
        if kind != "fragment" and kind not in _OPERATIONS:
            raise Unclear(_NOT_PLAIN)
        fields = (
            fragments.setdefault(parser.name(), []) if kind == "fragment" else operations.setdefault(kind, [])
        )
        fields += parser.selections(0)
    found = [f"{kind}.{name}" for kind, fields in operations.items() for name in _spread(fields, fragments)]
    if not found:
        raise Unclear("it has no GraphQL query to be checked")
    return found


def _spread(fields: list[str], fragments: dict[str, list[str]]) -> Iterator[str]:
    """With each fragment's fields in its place."""
    waiting, seen = fields[::-1], set()
    while waiting:
        if not (field := waiting.pop()).startswith(_SPREAD):
            yield field
        elif (name := field.removeprefix(_SPREAD)) not in fragments:
            raise Unclear(_NOT_PLAIN)
        elif name not in seen:
            seen.add(name)
            waiting += fragments[name][::-1]


class _Parser:
    def __init__(self, document: str) -> None:
        self._document, self._at, self.token = document, 0, ""
        self._take()

    def _take(self) -> str:
        if not (match := _TOKEN.match(self._document, self._at)):
            raise Unclear(_NOT_PLAIN)
        taken, self.token, self._at = self.token, match[1], match.end()
        return taken

    def _takes(self, token: str) -> bool:
        return self.token == token and bool(self._take())

    def name(self) -> str:
        if not _NAME.fullmatch(self.token):
            raise Unclear(_NOT_PLAIN)
        return self._take()

    def _skip(self, opening: str) -> None:
        """Past the matching bracket, if this one comes next."""
        expected = [_CLOSING[opening]] if self._takes(opening) else []
        while expected:
            if (token := self._take()) in _CLOSING:
                expected.append(_CLOSING[token])
            elif token in ("", ")", "]", "}") and token != expected.pop():
                raise Unclear(_NOT_PLAIN)

    def _skip_arguments(self) -> None:
        """And the directives after them."""
        self._skip("(")
        while self._takes("@"):
            self.name()
            self._skip("(")

    def selections(self, depth: int) -> list[str]:
        """Skips what is left of a definition's or an inline fragment's head, and reads what it selects."""
        while _NAME.fullmatch(self.token):
            self._take()
        self._skip_arguments()
        if depth > _MAX_DEPTH or not self._takes("{"):
            raise Unclear(_NOT_PLAIN)
        found = []
        while not self._takes("}"):
            if not self._takes(_SPREAD):
                name = self.name()
                found.append(self.name() if self._takes(":") else name)
                self._skip_arguments()
                self._skip("{")
            elif self.token in ("on", "@", "{"):
                found += self.selections(depth + 1)
            else:
                found.append(_SPREAD + self.name())
                self._skip_arguments()
        return found
