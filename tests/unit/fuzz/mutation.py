"""Turns valid samples into inputs that are nearly valid. The same seed gives the same inputs."""

import re
import sys

# A string, a number, a literal or a flat list or table, in JSON and in TOML.
_VALUE = re.compile(
    rb'"(?:[^"\\\n]|\\.){0,200}+"|-?\b[0-9][0-9.]{0,30}+|true|false|null|\[[^][]{0,200}+\]|\{[^{}]{0,200}+\}'
)
_TOKEN = re.compile(rb"\w+|[\s\S]")
_ODD_VALUES = (
    *b'null true false 0 -1 1.5 1e308 1e999 NaN Infinity nan inf 18446744073709551616 1979-05-27 ""'.split(),
    *rb'"x" "/" ".." "a\nb" "\u0000" "\ud800" "\udcff" "\u00a0" "\u00b2" [] {} [[]] [{}] [null] [1]'.split(),
    b'"\xff"', b'["x"]', b'{"a":1}', b"{a=1}", b"9" * 400, b"9" * 5000, b"0x" + b"f" * 5000,
    b'"%s"' % (b"x" * 5000),
)  # fmt: skip
_ODD_BYTES = (
    b"\0", b"\xff", b"\x80", b"\x7f", b"\n", b"\r", b"\r\n", b" ", b"\t", b"\\", b'"', b"'", b"\xef\xbb\xbf",
    b"\xc2\xa0", b"\xed\xa0\x80", b"\xe2\x80\xa8", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0" * 4, b"\xff" * 8,
    b"\xdd\xff\xff\xff\xff", b"\x91" * 2000,  # in MessagePack, a huge list and a deep one
)  # fmt: skip


def mutated(target, random):
    data = random.choice(target.samples)
    for _ in range(random.choice((1, 1, 1, 2, 2, 3, 6))):
        data = random.choice(_STEPS)(data, target, random)
    return data


def _span(data, random):
    start = random.randint(0, len(data))
    return start, min(len(data), start + random.choice((0, 1, 1, 2, 4, 8, 40)))


def _word(target, random):
    source = random.choice(target.samples)
    return random.choice(random.choice((target.words or _ODD_BYTES, _ODD_BYTES, _TOKEN.findall(source))))


def _flip_a_bit(data, target, random):
    at = random.randrange(len(data) or 1)
    return data[:at] + bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :]


def _cut(data, target, random):
    start, end = _span(data, random)
    return data[:start] + random.choice((data[end:], data[end:], b""))


def _overwrite(data, target, random):
    """Lengths and offsets elsewhere stay true."""
    at, word = random.randint(0, len(data)), _word(target, random)
    return data[:at] + word + data[at + len(word) :]


def _replace(data, target, random):
    start, end = _span(data, random)
    return data[:start] + _word(target, random) + data[end:]


def _splice(data, target, random):
    other = random.choice(target.samples)
    return data[: random.randint(0, len(data))] + other[random.randint(0, len(other)) :]


def _repeat(data, target, random):
    start, end = _span(data, random)
    return data[:start] + data[start:end] * random.choice((2, 3, 70)) + data[end:]


def _change_a_value(data, target, random):
    """The syntax stays sound, so this reaches the code behind it."""
    if not (values := list(_VALUE.finditer(data))):
        return _overwrite(data, target, random)
    found = random.choice(values)
    kind = random.randrange(8)
    if kind == 0:
        value = _nested(found[0], random)
    elif kind == 1:
        value = random.choice(values)[0]
    elif kind == 2:
        value = b'"%s"' % _word(target, random)
    else:
        value = random.choice(_ODD_VALUES)
    return data[: found.start()] + value + data[found.end() :]


def _nested(value, random):
    """What is barely shallow enough for one function is too deep for one that it calls."""
    limit = sys.getrecursionlimit()
    depth = random.choice((1, 1, 60, limit // 2 - random.randrange(60), limit - random.randrange(90), 5000))
    opening, closing = random.choice(((b"[", b"]"), (b'{"a":', b"}")))
    return opening * depth + value + closing * depth


_STEPS = (_flip_a_bit, _cut, _overwrite, _replace, _replace, _splice, _repeat, *[_change_a_value] * 4)


def stretched(target, random):
    """A function that gives an input of about any size, by repeating one or two parts of a short one."""
    data = mutated(target, random)[:4000] if random.random() < 0.3 else random.choice(target.samples)
    places = sorted(random.randint(0, len(data)) for _ in range(random.choice((1, 1, 2))))
    parts = [_part(data, at, target, random) for at in places]
    ending = random.choice((data[places[-1] :], data[places[-1] :], b"", _word(target, random)))

    def of_size(size):
        starts = (data[start:end] for start, end in zip([0, *places], places, strict=False))
        repeated = (_times(part, size // len(parts)) for part in parts)
        return b"".join(start + more for start, more in zip(starts, repeated, strict=True)) + ending

    return of_size


def _part(data, at, target, random):
    """A NUL and an N stand for a count, since a thousand like keys are only one."""
    tokens = _TOKEN.findall(data, at)[: random.choice((1, 2, 3, 4, 6, 8, 12))]
    line = data[at:].partition(b"\n")[0][:200] + b"\n"
    words = _word(target, random)[:20] + random.choice((b"", _word(target, random)[:20]))
    part = random.choice((b"".join(tokens), b"".join(tokens), line, words)) or b"a"
    return re.sub(rb"[a-z]\b", b"\\g<0>\0N", part, count=1) if random.random() < 0.3 else part


def _times(part, size):
    if b"\0N" not in part:
        return part * (size // len(part))
    return b"".join(part.replace(b"\0N", b"%d" % n) for n in range(size // (len(part) + 2)))
