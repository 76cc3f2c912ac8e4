"""Which file names in a workspace are taken for secrets. It imports little, so the keeper can load it."""

from agent_run._policy.names import fold

NAMES = frozenset({".env", ".netrc", ".pypirc", ".git-credentials"})
PREFIX, SUFFIX = ".env.", ".token"
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")


def is_secret_name(name: str) -> bool:
    """In any spelling. The search takes up an unusual one only where the file system does."""
    return _is_spelt_as_secret(name) or _is_spelt_as_secret(fold(name))


def _is_spelt_as_secret(name: str) -> bool:
    is_variant = name.startswith(PREFIX) and not name.endswith(_TEMPLATE_SUFFIXES)
    return is_variant or name in NAMES or name.endswith(SUFFIX)


def is_env_file(name: str) -> bool:
    """Programs load these whenever they exist, and crash if one cannot be read."""
    return fold(name).startswith(PREFIX) or fold(name).endswith(".env")
