"""Comparing file names as a file system that ignores case does. It imports nothing, for the keeper's sake."""

# HFS+ passes over these joiners and marks of direction.
_IGNORED = dict.fromkeys((*range(0x200C, 0x2010), *range(0x202A, 0x202F), *range(0x206A, 0x2070), 0xFEFF))


def fold(name: str) -> str:
    """The name in lower case. Letters beyond ASCII can fold into it: a Kelvin sign is a `k`.

    This errs towards taking two names for the same. Only the file system knows whether they are.
    """
    return name.lower() if name.isascii() else name.translate(_IGNORED).upper().casefold()
