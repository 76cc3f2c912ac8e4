"""Every model that a request names."""

import re
from collections.abc import Iterator

from msgspec import Raw

from agent_run._policy.rules import bodies
from agent_run._policy.rules.reading import Request, Unclear

# Gemini and Bedrock have the model in the path, and Azure its deployment. A tuned model keeps its prefix.
_IN_THE_PATH = re.compile(
    r"(?i)/models/(.+?)(?::[a-z]+$|/operations/|$)|/(tunedModels/[^/:]+)|/(?:deployments|engines|model)/([^/]+)"
)
_NAMING = ("model", "models")  # the second is OpenRouter's list of those to fall back on
# Batches, tools and sessions name models of their own.
_HOLDING = (
    "requests", "request", "params", "batch", "inputconfig", "input_config", "tools", "session", "fallbacks",
)  # fmt: skip
_MAX_DEPTH = 8


def named_by(request: Request) -> list[str]:
    found = ["".join(groups) for groups in _IN_THE_PATH.findall(request.path)]
    parameters = [value for name, value in request.parameters if name == "model"]
    fields = bodies.form_values(request, "model")
    if len(parameters) > 1 or len(fields) > 1:
        raise Unclear("it has the key model twice")
    found += parameters + fields
    if bodies.is_json(request):
        document = bodies.json_of(request)
        if bodies.first_byte(document) not in (b"{", b"["):
            raise Unclear("its body is not the JSON that was expected")
        found += _in_json(document, 0)
    if not all(name.isprintable() and re.fullmatch(r"\S{1,256}", name) for name in found):
        raise Unclear("its model is not a plain name")
    return [name.removeprefix("models/") for name in found]


def _in_json(raw: Raw, depth: int) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        raise Unclear("its body nests too deeply")
    for item in (item for item in bodies.items(raw) if bodies.first_byte(item) == b"{"):
        for key, value in bodies.members(item, _NAMING + _HOLDING).items():
            if key in _HOLDING:
                yield from _in_json(value, depth + 1)
            else:
                names = (bodies.text(one, key) for one in bodies.items(value))
                yield from (name for name in names if name is not None)
