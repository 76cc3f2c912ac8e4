"""Turning a request that carries a stand-in into one that carries the real value. Pure."""

import binascii
import contextlib
import functools
import re
from collections.abc import Sequence
from urllib.parse import unquote

import h11
from msgspec import Struct

from agent_run._policy import github, routes
from agent_run._supervisor.proxy.config import Secret
from agent_run._supervisor.proxy.http import Headers, Refusal, end_to_end

_MODEL_CALLS = ("/completions", "/embeddings", "/responses", "/messages")
_GEMINI_CALL, _FIELD_MASKS = "generatecontent", ("fields", "$fields")


class Outgoing(Struct, frozen=True):
    """A request as its upstream gets it."""

    name: str  # of the secret
    upstream: routes.Url
    target: str
    headers: Headers
    masked: list[str]  # what the reply must not show
    uses_tokens: bool
    names: tuple[str, ...] = ()  # of every secret that it carries
    beneath: str = ""  # its target, as rules name it


def secrets_at(path: str, secrets: Sequence[Secret]) -> tuple[list[Secret], str]:
    """Those whose base URL the path starts with, and the rest of the path."""
    prefix, *rest = re.split(r"(?=[/?])", path[1:], maxsplit=1)
    found = [secret for secret in secrets if secret.prefix == prefix]
    if not found:
        raise Refusal(404, "this is the run's proxy. Use it as $HTTPS_PROXY, or through a secret's base URL")
    return found, "".join(rest)


def upstream_of(secret: Secret) -> routes.Url:
    return _parsed(secret.route.upstream or "")


@functools.cache
def _parsed(text: str) -> routes.Url:
    upstream = routes.parse_url(text)
    assert upstream is not None
    return upstream


def carries(request: h11.Request, secret: Secret) -> bool:
    """Whether its stand-in is in a header or in the query."""
    query = request.target.decode().partition("?")[2]
    return secret.placeholder in "\n".join([query, *[_readable(v) for _, v in request.headers.raw_items()]])


def outgoing(request: h11.Request, candidates: Sequence[Secret], rest: str, *, has_site: bool) -> Outgoing:
    """The stand-in says which secret is meant, wherever the client has put it.

    The value goes only in its own header. Put wherever the stand-in is, it could be stored and read back.
    `has_site` says whether GitHub's token leads to a site with repositories.
    """
    path, _, query = rest.partition("?")
    plain_path = unquote(unquote(path)).lower()
    if ".." in re.split(r"[/\\;]", plain_path):
        raise Refusal(400, "the path must not lead out of the secret's upstream")
    meant = [secret for secret in candidates if carries(request, secret)]
    if not meant:
        names = " or ".join(f"${secret.route.name}" for secret in candidates)
        raise Refusal(401, f"send the value of {names} as the credential. It changes with each attempt")
    if request.method == b"TRACE":
        raise Refusal(405, "TRACE would echo the secret")
    first, upstream = meant[0], upstream_of(meant[0])
    # A client may send two keys at once, as a gateway's and the provider's.
    together = [secret for secret in meant if secret.route.upstream == first.route.upstream]
    credentials = {name.lower(): (name, value) for name, value in map(_credential, reversed(together))}
    stand_ins = [secret.placeholder for secret in meant]
    dropped = [b"host", b"accept-encoding", b"range", *credentials]
    parameters = [part for part in query.split("&") if not _holds(part, stand_ins)]
    if _GEMINI_CALL in plain_path:  # Google lets a caller leave the token counts out of a reply
        dropped.append(b"x-goog-fieldmask")
        parameters = [part for part in parameters if unquote(part.partition("=")[0]) not in _FIELD_MASKS]
    kept = end_to_end(request, *dropped)
    headers = [
        (b"Host", upstream.authority.encode()),
        *((name, value) for name, value in kept if not _holds(_readable(value), stand_ins)),
        (b"Accept-Encoding", b"identity"),
        *credentials.values(),
    ]
    if (kept_query := "&".join(parameters)) != query:
        rest = f"{path}?{kept_query}" if kept_query else path
    target = "/" + (upstream.path + rest).removeprefix("/")
    masked = [form for secret in together for form in spellings(secret.value)]
    # Nothing at a site is paid for in tokens, unless a gateway serves models beside it.
    is_to_site = has_site and first.route.name == routes.GITHUB
    is_model_call = request.method == b"POST" and plain_path.rstrip("/").endswith(_MODEL_CALLS)
    uses_tokens = is_model_call or not is_to_site
    carried = tuple(secret.route.name for secret in together)
    beneath = github.as_on_github_com(target) if has_site and routes.GITHUB in carried else rest
    return Outgoing(first.route.name, upstream, target, headers, masked, uses_tokens, carried, beneath)


@functools.cache
def spellings(value: str) -> list[str]:
    """The value, and the letters that it alone decides in base64, at each of the three alignments."""
    if len(value) < routes.MIN_GUARDED_LENGTH:
        return []
    forms = [value]
    for before in range(3):
        encoded = binascii.b2a_base64(bytes(before) + value.encode()).decode()
        start, end = -(-before * 8 // 6), (before + len(value)) * 8 // 6
        forms.append(encoded[start:end])
    return forms


def _credential(secret: Secret) -> tuple[bytes, bytes]:
    name, _, template = (secret.route.header or "").partition(":")
    return name.encode(), template.strip().replace("{}", secret.value).encode()


def _holds(text: str, stand_ins: Sequence[str]) -> bool:
    return any(map(text.__contains__, stand_ins))


def _readable(value: bytes) -> str:
    """A header's value, with a Basic name and password decoded."""
    if value[:6].lower() == b"basic ":
        with contextlib.suppress(binascii.Error):
            value = binascii.a2b_base64(value[6:], strict_mode=True)
    return value.decode("latin-1")
