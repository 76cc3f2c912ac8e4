"""Finds Ctrl-P Ctrl-Q among what is typed, and lets everything else through."""

import re

from agent_run._supervisor.terminal.keys import control

_FIRST, _SECOND = re.compile(control(b"p")), re.compile(control(b"q"))
_KEY = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b|[\x10\x11]|[^\x1b\x10\x11]+")
_UNFINISHED = re.compile(rb"\x1b(?:\[[0-?]{0,64})?\Z")
# With kitty's protocol, letting a key go, and Ctrl itself, are reported too.
_NO_KEY_PRESS = re.compile(rb"\x1b\[(?:[0-9:]*;[0-9]*:3[0-9;:]*[u~A-Z]|574(?:4[1-9]|5[0-4])[0-9;:]*u)")
_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
_SECONDS_FOR_SECOND_KEY = 0.5
_SECONDS_FOR_REST_OF_KEY = 0.05


class DetachKeys:
    """It does no I/O. Ctrl-P waits a moment for Ctrl-Q, and then goes to the program after all."""

    def __init__(self) -> None:
        self.were_typed = False
        self._follows_first = False  # the last key was Ctrl-P, whether or not that is still held back
        self._is_pasting = False
        self._held = b""
        self._unfinished = b""

    def feed(self, typed: bytes) -> bytes:
        """Returns what the program is to get now."""
        typed, self._unfinished = self._unfinished + typed, b""
        if unfinished := _UNFINISHED.search(typed):
            typed, self._unfinished = typed[: unfinished.start()], unfinished[0]
        passed = []
        for key in _KEY.findall(typed):
            if self._follows_first and _SECOND.fullmatch(key):
                self.were_typed = True
                break
            passed.append(self._on_key(key))
        return b"".join(passed)

    def _on_key(self, key: bytes) -> bytes:
        if _NO_KEY_PRESS.fullmatch(key):
            if not self._held:
                return key
            self._held += key
            return b""
        if key in (_PASTE_START, _PASTE_END):
            self._is_pasting = key == _PASTE_START
        self._follows_first = not self._is_pasting and _FIRST.fullmatch(key) is not None
        earlier, self._held = self._held, key if self._follows_first else b""
        return earlier if self._follows_first else earlier + key

    def patience(self) -> float | None:
        """The seconds after which to call `give_up`, if nothing more is typed."""
        if self._held:
            return _SECONDS_FOR_SECOND_KEY
        return _SECONDS_FOR_REST_OF_KEY if self._unfinished else None

    def give_up(self) -> bytes:
        """Returns what was held back."""
        self._follows_first &= not self._unfinished
        held, self._held, self._unfinished = self._held + self._unfinished, b"", b""
        return held
