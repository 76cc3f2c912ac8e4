"""Telling keys apart in what a terminal sends, whichever keyboard protocol the program has asked for."""

import re

# What a terminal sends by itself, when a program has asked it something.
_REPLY = re.compile(
    rb"\x1b(?:\[(?:[0-9]+;[0-9]+R|[?>][0-9;]*[cnu]|\??[0-9;]*\$y|0n|[0-9;]+t)"
    rb"|[\]P_][^\x07\x1b]*(?:\x07|\x1b\\))"
)


def control(letter: bytes) -> bytes:
    """A pattern for Ctrl with this key: as one byte, and in kitty's and xterm's extended forms."""
    return re.escape(bytes([letter[0] & 0x1F])) + b"|" + encoded_control(letter)


def encoded_control(letter: bytes) -> bytes:
    # kitty names the key itself, or, on a layout such as Russian, the Latin key in its place.
    key = rb"(?:%d(?::[0-9]*)*|[0-9]{4,}:[0-9]*:%d)" % (letter[0], letter[0])
    with_control = rb"(?:5|69|133|197)"  # Caps Lock and Num Lock may be on
    pressed_or_repeated = rb"(?::[12])?(?:;[0-9:]*)?"
    kitty = key + b";" + with_control + pressed_or_repeated + b"u"
    return rb"\x1b\[(?:%b|27;5;%d~)" % (kitty, letter[0])


def is_interrupt(keys: bytes, plain_keys: tuple[bytes, ...] = (b"\x03", b"\x1c")) -> bool:
    """Whether they hold Ctrl-C or Ctrl-\\."""
    if any(key in keys for key in plain_keys):
        return True
    return b"\x1b[" in keys and bool(re.search(encoded_control(b"c") + b"|" + encoded_control(b"\\"), keys))


def replies_in(keys: bytes) -> bytes:
    return b"".join(_REPLY.findall(keys))
