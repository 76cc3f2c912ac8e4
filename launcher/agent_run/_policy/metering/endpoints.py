"""How a call is billed, going by its method and path.

A path counts as free only in its plain spelling, and as billed in any spelling that a server might accept.
"""

import functools
import re
from typing import Literal
from urllib.parse import unquote

from msgspec import Struct

from agent_run._policy import routes

Kind = Literal[
    "free",
    "upload",  # free, but a batch may be made of it
    "chat",  # its stream has the usage only on request
    "response",  # it may go on in the background
    "model",
    "embedding",
    "image",
    "speech",
    "transcription",
    "batch",
    "unmeterable",  # the provider bills for work that it reports late, elsewhere or never
    "unknown",
]

_PLAIN = re.compile(r"(/[A-Za-z0-9_-][A-Za-z0-9_.:-]*)+/?")
_FREE = re.compile(
    r"/(files|uploads(/[^/]+/(parts|complete))?|moderations|messages/count_tokens|responses/input_tokens"
    r"|conversations(/[^/]+(/items)?)?|chat/completions/chatcmpl-[^/]+|[^/]+/[^/:]+/cancel"
    r"|[^/:]+:(counttokens|computetokens|cancel)|files:register)$"
)
# The first match wins.
_BILLED: dict[Kind, str] = {
    "unmeterable": r"/(fine_tuning/jobs(/[^/]+/resume)?|evals/[^/]+/runs|threads/([^/]+/)?runs"
    r"|submit_tool_outputs|realtime/(calls(/[^/]+/accept)?|(translations/)?client_secrets"
    r"|(transcription_)?sessions)|live/sessions(/[^/]+/(accept|fork))?|chatkit/sessions"
    r"|agents/(sessions(/[^/]+/events)?|automations(/[^/]+(/(invocations|resume))?)?)"
    r"|tunedmodels|tuningjobs|batchpredictionjobs|(images|audio/speech)/jobs)|:predictlongrunning",
    "batch": r"/messages/batches|:(batchgeneratecontent|asyncbatchembedcontent)",
    "chat": r"/completions",
    "response": r"/(responses|interactions)",
    "model": r"/(messages|responses/compact)|:(stream)?generatecontent",
    "embedding": r"/(embeddings|rerank|cachedcontents)|:(embedcontent|batchembedcontents)",
    "image": r"/images/(generations|edits|variations)",
    "speech": r"/audio/speech",
    "transcription": r"/audio/(transcriptions|translations)",
}
# Services that have nothing to do with models use these names too.
_BILLED_BY_PROVIDERS: dict[Kind, str] = {
    "unmeterable": r"/(videos(/(edits|extensions|[^/]+/remix))?|sessions(/[^/]+/events)?|dreams|auth_tokens"
    r"|deployments(/[^/]+(/(run|unpause))?)?|triggers(/[^/]+/executions)?|keys)",
    "batch": r"/batches",
    "image": r"/images|/imagen[^/]*:predict",
}
_PATTERNS, _PROVIDERS_PATTERNS = (
    {kind: re.compile(f"(?:{pattern})$") for kind, pattern in table.items()}
    for table in (_BILLED, _BILLED_BY_PROVIDERS)
)
_MODEL_IN_PATH = re.compile(r"/models/([^/:]+):[a-z]+$")
_OVERRIDES = frozenset((b"x-http-method-override", b"x-http-method", b"x-method-override"))
_MODEL_KEYS = routes.BUILT_IN.keys() - {routes.GITHUB}
_PROVIDERS = re.compile(r"(^|\.)(openai\.com|anthropic\.com|openrouter\.ai|openai\.azure\.com)$")


class Endpoint(Struct, frozen=True):
    kind: Kind
    path: str  # normalised
    model: str = ""  # where the path names it
    kind_with_model: Kind = "unknown"  # what an unknown one is, if its body shows that it is for a model
    hides_usage: bool = False  # it asks for part of the reply, or for a form that is not JSON
    is_plain: bool = False  # no server could take the path for another

    @property
    def is_free(self) -> bool:
        return self.kind in ("free", "upload")

    def names(self, identifier: str) -> bool:
        """Whether it is about a stored object with this id."""
        return bool(identifier) and f"/{identifier.lower()}/" in self.path.replace(":", "/") + "/"


def is_provider(secret: str, host: str) -> bool:
    return (
        secret in _MODEL_KEYS or host == "generativelanguage.googleapis.com" or bool(_PROVIDERS.search(host))
    )


@functools.lru_cache(64)
def endpoint_of(method: str, target: str, header_names: frozenset[bytes], *, at_provider: bool) -> Endpoint:
    """The names of the headers are in lower case."""
    written, _, query = target.partition("?")
    is_plain = bool(_PLAIN.fullmatch(written))
    path = written.lower().rstrip("/") if is_plain else _normalised(written)
    parameters = [unquote(part).lower().lstrip("$").partition("=") for part in query.split("&") if part]
    hides_usage = b"x-goog-fieldmask" in header_names or any(
        name in ("fields", "callback", "httpheaders") or (name == "alt" and value not in ("json", "sse"))
        for name, _, value in parameters
    )
    is_overridden = not _OVERRIDES.isdisjoint(header_names) or any(
        name in ("httpmethod", "httpheaders", "_method") for name, _, _ in parameters
    )
    if method in ("GET", "HEAD", "OPTIONS", "DELETE") and not is_overridden:
        return Endpoint("free", path, hides_usage=hides_usage, is_plain=is_plain)
    kind, with_model = _match(_PATTERNS, path), _match(_PROVIDERS_PATTERNS, path)
    if kind == "unknown" and is_plain and _FREE.search(path):
        kind = "upload" if path.endswith("/files") else "free"
    elif kind == "unknown" and at_provider:
        kind = with_model
    model = _MODEL_IN_PATH.search(path)
    return Endpoint(kind, path, model[1] if model else "", with_model, hides_usage, is_plain)


def _match(patterns: dict[Kind, re.Pattern[str]], path: str) -> Kind:
    return next((kind for kind, pattern in patterns.items() if pattern.search(path)), "unknown")


def _normalised(path: str) -> str:
    decoded = re.split(r"[#?\0]", unquote(unquote(path)).lower())[0]
    segments = (segment.partition(";")[0].strip() for segment in re.split(r"[/\\]", decoded))
    return "".join(f"/{segment}" for segment in segments if segment not in ("", ".")).removesuffix(".json")
