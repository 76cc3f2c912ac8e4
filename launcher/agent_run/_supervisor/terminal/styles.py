"""The style of text: colours, bold and the like, kept as the parameters that select it.

pyte's own idea of a style has no dim text, and turns a palette's colours into fixed ones.
"""

import functools

_PARTS = {
    "bold": (1,),
    "dim": (2,),
    "italic": (3,),
    "underline": (4, 21),
    "blink": (5, 6),
    "reverse": (7,),
    "hidden": (8,),
    "struck": (9,),
    "foreground": (*range(30, 39), *range(90, 98)),
    "background": (*range(40, 49), *range(100, 108)),
    "overline": (53,),
    "underline colour": (58,),
}
_PART_SET_BY = {str(number): part for part, values in _PARTS.items() for number in values}
_PARTS_CLEARED_BY = {
    "": tuple(_PARTS),
    "22": ("bold", "dim"),
    "23": ("italic",),
    "24": ("underline",),
    "25": ("blink",),
    "27": ("reverse",),
    "28": ("hidden",),
    "29": ("struck",),
    "39": ("foreground",),
    "49": ("background",),
    "55": ("overline",),
    "59": ("underline colour",),
}
_TAKE_A_COLOUR = ("38", "48", "58")
_LONGEST_PART = 32


def _parts(parameters: str) -> dict[str, str]:
    parts: dict[str, str] = {}
    words = parameters.split(";")
    while words:
        word = words.pop(0).lstrip("0")
        code = word.partition(":")[0]
        if word in _TAKE_A_COLOUR:
            count = 2 if words[:1] == ["5"] else 4  # from the palette, or as red, green and blue
            word, words = ";".join([word, *words[:count]]), words[count:]
            if word.count(";") < count:
                break
        if code in _PART_SET_BY and len(word) <= _LONGEST_PART:
            parts[_PART_SET_BY[code]] = word
        for part in _PARTS_CLEARED_BY.get(code, ()):
            parts.pop(part, None)
    return parts


@functools.lru_cache(maxsize=1024)
def changed(style: str, parameters: str) -> str:
    """The style after a sequence with these parameters. The plain style is empty."""
    return ";".join(_parts(f"{style};{parameters}").values())


@functools.lru_cache(maxsize=1024)
def background(style: str) -> str:
    """The part of it that erased cells get."""
    return _parts(style).get("background", "")


def select(style: str) -> bytes:
    return f"\x1b[0;{style}m".encode() if style else b"\x1b[0m"
