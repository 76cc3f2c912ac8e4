"""Regular expressions for the names that agent-run guards, in every spelling that APFS takes for them."""

import re

from agent_run._policy import known_paths, secret_names

# Only these are ever written into a profile, so no name that a run chose can be.
KNOWN_NAMES = frozenset({
    ".git", *known_paths.PROTECTED_NAMES, *known_paths.PROTECTED_IN_GIT,
    *known_paths.PROTECTED_IN_WORKTREE_ADMIN, *secret_names.NAMES,
})  # fmt: skip
# A character beyond ASCII folds into each of these: two ligatures, the Kelvin sign and the long s.
_ALSO_BEYOND_ASCII = ("fi", "st", "k", "s")
_BEYOND_ASCII = "[^ -~]+"


def path_pattern(name: str, depth: int) -> str:
    """Matches the paths that end in one of the known names, with so many directories before it."""
    assert name in KNOWN_NAMES
    return "^" + "/[^/]+" * depth + "/" + "".join(map(_pattern, re.findall("fi|st|.", name))) + "$"


def _pattern(letters: str) -> str:
    if len(letters) > 1:
        plain = "".join(map(_pattern, letters))
    else:
        plain = f"[{letters.upper()}{letters}]" if letters.isalpha() else "[.]" if letters == "." else letters
    return f"({plain}|{_BEYOND_ASCII})" if letters in _ALSO_BEYOND_ASCII else plain
