"""Words for people. Text from users and agents passes through here before a terminal sees it."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on: control characters, bidi overrides, stray bytes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def storable(text: str) -> str:
    """Spell out bytes that are not UTF-8, which JSON cannot hold."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()


def shell_word(text: str) -> str:
    """Quote it for a command that a person will paste. A shell reads even unprintable text back as it was."""
    import shlex

    if text.isprintable():
        return shlex.quote(text)
    data = text.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and b not in b"'\\!" else f"\\{b:03o}" for b in data)
    return f"$'{''.join(plain)}'"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quoted(value: object) -> str:
    return shorten(repr(value), 80)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The nearest of the known words, whatever its case."""
    import difflib
    import unicodedata

    spellings = {one.lower(): one for one in known}
    plain = unicodedata.normalize("NFKC", word[:80]).lower()
    return spellings[difflib.get_close_matches(plain, list(spellings), n=1, cutoff=0)[0]]


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 2):g}s"
    parts, rest = [], round(seconds)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:2])


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
