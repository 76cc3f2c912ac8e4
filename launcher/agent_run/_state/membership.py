"""What this machine remembers of its fleet."""

import contextlib
import os
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct

from agent_run._state.store import Store
from agent_run.errors import Error, PolicyError

T = TypeVar("T")
_FORMAT_VERSION = 1
RELAY_LOCK = "\0relay"


class Membership(Struct, frozen=True, kw_only=True):
    version: int = _FORMAT_VERSION
    url: str
    host: str
    machine: str  # tells two machines of one name apart
    creds: str | None = None
    nkey: str | None = None
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    lease: float | None = None
    is_percent_encoded: bool = False  # the name and password in the URL
    all_accounts: bool = False  # root's relay serves the whole machine
    has_relay: bool | None = None  # 759fade did not say

    @property
    def login(self) -> dict[str, str]:
        """For the client library, which would take them from the URL as they are written."""
        parts = next((urlsplit(url) for url in self.url.split(",") if "@" in url), None)
        if not (parts and self.is_percent_encoded):
            return {}
        name = unquote(parts.username or "")
        return (
            {"token": name} if parts.password is None else {"user": name, "password": unquote(parts.password)}
        )

    @property
    def broker(self) -> str:
        """For people: without its password."""
        return ",".join(urlsplit(url).netloc.rpartition("@")[2] for url in self.url.split(","))

    @property
    def has_credentials(self) -> bool:
        return bool("@" in self.url or self.creds or self.nkey or self.cert)


class Progress(Struct, kw_only=True):
    """How far the relay has got. A bucket is known by when it was made, since a broker can lose its store."""

    version: int = _FORMAT_VERSION
    orders: dict[str, str] = {}  # the newest for each key, as it came
    orders_stream: str = ""
    history: int = 0  # its file's inode
    events_sent: int = 0
    events_place: int = 0  # of the last one, in the stream


class Issued(Struct, kw_only=True):
    """The orders to stop that were given at this machine."""

    version: int = _FORMAT_VERSION
    orders: list[str] = []


_NAMES: dict[type, str] = {Membership: "fleet", Progress: "fleet-progress", Issued: "fleet-issued"}


def check_url(text: str) -> str:
    urls = [url.strip() if "://" in url else f"nats://{url.strip()}" for url in text.split(",")]
    for url in urls:
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0
            is_sound = is_sound and not (parts.path.strip("/") or parts.query or parts.fragment)
        except ValueError:
            is_sound = False
        if not is_sound:
            hint = ", with any / , ? # or % in a password as %2F %2C %3F %23 or %25" * ("@" in text)
            raise PolicyError(
                f"the broker's URL will not do. Write it like tls://nats.example.com:4222{hint}"
            )
    return ",".join(urls)


def _path(store: Store, kind: type) -> str:
    return f"{store.path}/{_NAMES[kind]}.json"


def serves_all_accounts(store: Store) -> bool:
    with contextlib.suppress(Error, OSError):
        return os.geteuid() == 0 and required(store).all_accounts
    return False


def load(store: Store, kind: type[T]) -> T | None:
    path = _path(store, kind)
    try:
        with open(path, "rb") as file:
            stored = msgspec.json.decode(file.read(), type=dict[str, object])
        if stored.get("version") != _FORMAT_VERSION:
            raise Error(f"{path} was written by a newer agent-run. Upgrade this one")
        return msgspec.convert(stored, kind)
    except FileNotFoundError:
        return None
    except (ValueError, msgspec.DecodeError, RecursionError):
        if kind is not Membership:  # what matters can be had from the broker again
            return None
        raise Error(f"{path} is damaged. Delete it, and run: agent-ctl fleet join URL") from None


def save(store: Store, value: Membership | Progress | Issued) -> None:
    if isinstance(value, Membership):
        paths = filter(None, (value.creds, value.nkey, value.key or value.cert))
        _replace(store.credential_list, b"\0".join(map(os.fsencode, paths)), is_durable=True)
    _replace(_path(store, type(value)), msgspec.json.encode(value), is_durable=isinstance(value, Membership))


def _replace(path: str, data: bytes, *, is_durable: bool) -> None:
    with open(os.open(f"{path}.tmp", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        if is_durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(f"{path}.tmp", path)


def required(store: Store) -> Membership:
    if (membership := load(store, Membership)) is None:
        raise Error("this machine knows no broker. Run: agent-ctl fleet join URL")
    return membership
