"""The modes that a program has put a terminal in, and the bytes that undo them or set them again."""

import re
from typing import NamedTuple

from agent_run._supervisor.terminal import sequences
from agent_run._supervisor.terminal.sequences import RESTORE_CURSOR, SAVE_CURSOR, Splitter, numbers

# Matches only what changes a mode, so that ordinary output is not looked at piece by piece.
_CHANGE = re.compile(
    rb"[\x1b\x0e\x0f](?!(?<=\x1b)\[[0-9;:]*[A-Km])"  # most sequences only draw, and are ruled out quickly
    rb"(?:(?<!\x1b)"  # a shift between character sets
    rb"|\[(?P<marker>[<=>?]?)(?P<parameters>[0-9;]*)(?P<final>[hlrtu]| q|!p)"
    rb"|\[>(?P<resource>[0-9;]*)(?P<switch>[mn])"
    rb"|\](?P<command>[0-9]{1,3})(?P<text>;[^\x07\x18\x1a\x1b]*)?(?:\x07|\x1b\\)"
    rb"|[()*+][0-~]|[=>cno])"
)
_LAST_STYLE = re.compile(rb"(?s:.*)\x1b\[([0-9;:]*)m")

_ALTERNATE_SCREENS = (47, 1047, 1049)
_SAVES_THE_CURSOR = 1048  # an action, although it is spelt like a mode
# Setting one makes a terminal report its focus or its size, which a shell would take for typing.
_REPORTS_AT_ONCE = (b"?1004", b"?2048")
# Not being a VT52, wrapping, key repeat, the cursor, no local echo, and the usual cursor of tmux and screen.
_USUALLY_ON = {b"?2", b"?7", b"?8", b"?25", b"12", b"34"}
_LAST_MODE = 9999
_LAST_KEY_RESOURCE = 7
_LONGEST_SETTING = 4096
_DEEPEST_STACK = 64
_COLOURS = (4, 5, 10, 11, 12, 13, 14, 17, 19)  # the command that resets each is 100 higher
_REGION, _ORIGIN = b"region", b"?6"
_SOFT_RESET_CLEARS = (b"?1", b"?25", b"4", b"keypad", b"shift", b"(", b")", b"*", b"+", _REGION, _ORIGIN)


def without_reports(redo: bytes) -> bytes:
    """For the modes of a program that will be gone before the terminal has answered."""
    for name in _REPORTS_AT_ONCE:
        redo = redo.replace(b"\x1b[%bh" % name, b"")
    return redo


class _Setting(NamedTuple):
    redo: bytes
    undo: bytes


class _KeyboardStack:
    """The flags of kitty's keyboard protocol. A terminal has one such stack for each of its two screens."""

    def __init__(self) -> None:
        self._flags = [0]  # the first entry was there before the program

    def change(self, marker: bytes, values: list[int]) -> None:
        value, how = values[0], values[1] if len(values) > 1 else 1
        if marker == b">" and len(self._flags) <= _DEEPEST_STACK:
            self._flags.append(value)
        elif marker == b"<":
            self._flags = self._flags[: -(value or 1)] or [0]
        elif marker == b"=":
            current = self._flags[-1]
            self._flags[-1] = {2: current | value, 3: current & ~value}.get(how, value)

    def undo(self) -> bytes:
        first, *pushed = self._flags
        return (b"\x1b[<%du" % len(pushed) if pushed else b"") + (b"\x1b[=0u" if first else b"")

    def redo(self) -> bytes:
        first, *pushed = self._flags
        return (b"\x1b[=%du" % first if first else b"") + b"".join(b"\x1b[>%du" % flags for flags in pushed)


class Modes:
    """Follows what is written to a terminal. It does no I/O, and its size is bounded."""

    def __init__(self) -> None:
        self._splitter = Splitter(_LONGEST_SETTING)
        self._reset()

    def _reset(self) -> None:
        self._settings: dict[bytes, _Setting] = {}  # only those that are not as usual, oldest first
        self._alternate: int | None = None  # the mode with which that screen was entered
        self._main_keyboard, self._alternate_keyboard = _KeyboardStack(), _KeyboardStack()
        self._saved_titles = 0
        self._is_styled = False

    @property
    def is_on_alternate_screen(self) -> bool:
        return self._alternate is not None

    @property
    def has_application_keypad(self) -> bool:
        return b"keypad" in self._settings

    @property
    def unfinished(self) -> bytes:
        """The start of a sequence or a character whose end has not come yet."""
        return self._splitter.unfinished

    def is_set(self, private_mode: int) -> bool:
        if private_mode in _ALTERNATE_SCREENS:
            return self.is_on_alternate_screen
        name = b"?%d" % private_mode
        return (name in self._settings) != (name in _USUALLY_ON)

    def feed(self, data: bytes) -> None:
        data = self._splitter.whole(data)
        if b"\x1b" not in data and b"\x0e" not in data and b"\x0f" not in data:
            return
        for change in _CHANGE.finditer(data):
            if change["final"]:
                self._on_control(change["marker"], change["parameters"], change["final"], change[0])
            elif change["switch"]:
                self._on_key_resource(change["resource"], change["switch"], change[0])
            elif change["command"]:
                self._on_command(int(change["command"]), change["text"] or b"", change[0])
            else:
                self._on_short(change[0].removeprefix(b"\x1b"), change[0])
        if style := _LAST_STYLE.match(data):
            self._is_styled = bool(style[1].strip(b"0"))

    def on_resize(self) -> None:
        """A terminal drops its scroll region then, so that must not be set again."""
        if region := self._settings.get(_REGION):
            self._settings[_REGION] = region._replace(redo=b"")

    def undo(self) -> bytes:
        """Puts the terminal back as it was before the program. Empty if it is so already."""
        steps = [self._cancel()]
        if self._alternate is not None:
            steps += [self._alternate_keyboard.undo(), b"\x1b[?%dl" % self._alternate]
        elif left_behind := self._alternate_keyboard.undo():
            steps += [sequences.ENTER_ALTERNATE, left_behind, sequences.LEAVE_ALTERNATE]
        # Leaving that screen restores the style and character sets of before it, so these come after.
        steps += [setting.undo for setting in self._settings.values()]
        steps += [self._main_keyboard.undo(), b"\x1b[23;0t" * self._saved_titles]
        if self._is_styled or self._alternate is not None:
            steps.append(sequences.PLAIN_STYLE)
        return b"".join(steps)

    def redo_screen(self) -> bytes:
        """The first half of setting the modes again. The caller paints that screen, and calls `redo_rest`."""
        steps = [self._main_keyboard.redo(), b"\x1b[22;0t" * self._saved_titles]
        if self._alternate is not None:
            steps += [b"\x1b[?%dh" % self._alternate, self._alternate_keyboard.redo()]
        return b"".join(steps)

    def redo_rest(self) -> bytes:
        return b"".join(setting.redo for setting in self._settings.values())

    def undo_in_place(self) -> bytes:
        """Like `undo`, but it stays on the same screen, and does not move the cursor or change its style."""
        steps = [setting.undo for setting in self._settings_in_place()]
        return b"".join([self._cancel(), self._keyboard().undo(), *steps])

    def redo_in_place(self) -> bytes:
        steps = [setting.redo for setting in self._settings_in_place()]
        return b"".join([self._keyboard().redo(), *steps, self.unfinished])

    def _settings_in_place(self) -> list[_Setting]:
        left_alone = (_REGION, _ORIGIN, *_REPORTS_AT_ONCE)
        return [setting for name, setting in self._settings.items() if name not in left_alone]

    def _cancel(self) -> bytes:
        return sequences.CANCEL if self.unfinished.startswith(b"\x1b") else b""

    def _keyboard(self) -> _KeyboardStack:
        return self._main_keyboard if self._alternate is None else self._alternate_keyboard

    def _put(self, name: bytes, redo: bytes, undo: bytes, *, is_usual: bool) -> None:
        self._settings.pop(name, None)
        if not is_usual:
            self._settings[name] = _Setting(redo if len(redo) < _LONGEST_SETTING else b"", undo)

    def _on_control(self, marker: bytes, parameters: bytes, final: bytes, whole: bytes) -> None:
        values = numbers(parameters)
        if final in (b"h", b"l") and marker in (b"", b"?"):
            for number in values:
                self._on_mode(marker, number, is_on=final == b"h")
        elif final == b"u":
            self._keyboard().change(marker, values)
        elif (marker, final) == (b"?", b"r"):  # back to what the program had saved
            for number in values:
                self._on_mode(marker, number, is_on=b"?%d" % number in _USUALLY_ON)
        elif marker:
            return
        elif final == b"r":  # setting a region, or none, also moves the cursor
            redo, undo = (SAVE_CURSOR + step + RESTORE_CURSOR for step in (whole, b"\x1b[r"))
            self._put(_REGION, redo, undo, is_usual=not any(values))
        elif final == b" q":
            self._put(b"cursor shape", whole, b"\x1b[0 q", is_usual=not any(values))
        elif final == b"t" and values[0] in (22, 23):
            count = self._saved_titles + (1 if values[0] == 22 else -1)
            self._saved_titles = min(max(count, 0), _DEEPEST_STACK)
        elif final == b"!p":
            for name in _SOFT_RESET_CLEARS:  # terminals differ in what it clears, so each is still undone
                if setting := self._settings.get(name):
                    self._settings[name] = setting._replace(redo=b"")

    def _on_mode(self, marker: bytes, number: int, *, is_on: bool) -> None:
        if marker and number in _ALTERNATE_SCREENS:
            self._alternate = (self._alternate or number) if is_on else None
        elif 0 < number <= _LAST_MODE and number != _SAVES_THE_CURSOR:
            name = b"%b%d" % (marker, number)
            on, off = b"\x1b[%bh" % name, b"\x1b[%bl" % name
            redo, undo = (on, off) if is_on else (off, on)
            if name == _ORIGIN:
                undo += sequences.move_to(998)  # it sends the cursor to the top, where text is in the way
            self._put(name, redo, undo, is_usual=is_on == (name in _USUALLY_ON))

    def _on_key_resource(self, parameters: bytes, switch: bytes, whole: bytes) -> None:
        """xterm's modifyOtherKeys, and its kin."""
        resource, *value = numbers(parameters)
        if resource <= _LAST_KEY_RESOURCE:
            is_usual = switch == b"m" and (not value or (resource, value[0]) == (4, 0))
            self._put(b"keys %d" % resource, whole, b"\x1b[>%dm" % resource, is_usual=is_usual)

    def _on_command(self, number: int, text: bytes, whole: bytes) -> None:
        if number in _COLOURS and not text.endswith(b"?"):
            self._put(b"colour %d" % number, whole, b"\x1b]%d\x1b\\" % (100 + number), is_usual=False)
        elif number - 100 in _COLOURS and len(text) <= 1:
            self._settings.pop(b"colour %d" % (number - 100), None)
        elif number == 8:
            self._put(b"link", whole, b"\x1b]8;;\x1b\\", is_usual=text.endswith(b";"))
        elif number == 9 and text.startswith(b";4;"):
            self._put(b"progress", whole, b"\x1b]9;4;0\x1b\\", is_usual=text.startswith(b";4;0"))
        elif number == 22:
            self._put(b"pointer", whole, b"\x1b]22;\x1b\\", is_usual=len(text) <= 1)

    def _on_short(self, code: bytes, whole: bytes) -> None:
        if code == b"c":
            self._reset()
        elif code in (b"=", b">"):
            self._put(b"keypad", whole, b"\x1b>", is_usual=code == b">")
        elif len(code) == 2:
            self._put(code[:1], whole, b"\x1b%bB" % code[:1], is_usual=code.endswith(b"B"))
        else:
            self._put(b"shift", whole, b"\x0f", is_usual=code == b"\x0f")
