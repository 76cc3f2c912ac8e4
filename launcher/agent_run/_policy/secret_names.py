"""Which file names in a workspace are taken for secrets. It imports nothing, so the keeper can load it."""

NAMES = frozenset({".env", ".netrc", ".pypirc", ".git-credentials"})
PREFIX, SUFFIX = ".env.", ".token"
_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")


def is_secret_name(name: str) -> bool:
    is_variant = name.startswith(PREFIX) and not name.endswith(_TEMPLATE_SUFFIXES)
    return is_variant or name in NAMES or name.endswith(SUFFIX)


def is_env_file(name: str) -> bool:
    """Programs load these whenever they exist, and crash if one cannot be read."""
    return name.startswith(PREFIX) or name.endswith(".env")
