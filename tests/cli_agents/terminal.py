"""A terminal with a screen that tests can read, and keys that they can press."""

import os
import re
import time

import pexpect
import pyte

PATIENCE_SECONDS = 150
_PRIVATE_MODE = re.compile(r"\x1b\[\?([\d;]+)([hl])")
_KEYBOARD_MODE = re.compile(r"\x1b\[([<>])(\d*)u")
_OTHER_KEYS_MODE = re.compile(r"\x1b\[>4;?(\d*)m")
_ON_BY_DEFAULT = {"7", "25"}  # wrapping, and the cursor
# pyte would print parts of these.
_NOT_FOR_PYTE = re.compile(
    r"\x1b\[([<=>][0-?]*[ -/]*[@-~]|\?[0-?]*[ -/]*[a-gi-km-z]|\d* q)|\x1b[P_].*?\x1b\\"
)
_SCREEN_SWITCH = re.compile(r"\x1b\[\?1049[hl]")  # pyte has only one screen
_UNFINISHED = re.compile(r"\x1b(\[[0-?]*[ -/]*|[P_][^\x1b]*\x1b?)?\Z")
_KEYBOARD_QUERY = "\x1b[?u"


class Terminal:
    def __init__(self, account, command, environment):
        def become():
            if account.uid != os.geteuid():
                os.fchown(0, account.uid, -1)
                os.setgroups([])
                os.setgid(account.uid)
                os.setuid(account.uid)

        self.output = ""
        self._held = ""
        self._screen = pyte.Screen(120, 50)
        self._stream = pyte.Stream(self._screen)
        self._child = pexpect.spawn(
            command[0],
            list(command[1:]),
            env=account.environment | environment | {"TERM": "xterm-256color"},
            cwd=account.workspace,
            preexec_fn=become,
            dimensions=(self._screen.lines, self._screen.columns),
            encoding="utf-8",
            codec_errors="replace",
        )
        self._screen.write_process_input = self._child.send

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def _read(self):
        """Returns whether the program is still there."""
        try:
            data = self._child.read_nonblocking(1 << 16, timeout=0.1)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.output += data
        data = self._held + data
        unfinished = _UNFINISHED.search(data)
        end = unfinished.start() if unfinished else len(data)
        data, self._held = data[:end], data[end:]
        if _KEYBOARD_QUERY in data:
            self._child.send("\x1b[?0u")  # so that programs use the kitty keyboard protocol
        data = _SCREEN_SWITCH.sub("\x1b[2J\x1b[H", data)
        self._stream.feed(_NOT_FOR_PYTE.sub("", data))
        return True

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self._read() or condition(), f"the program ended, and left this:\n{self.text}"
            assert time.monotonic() < deadline, f"it never happened. The screen shows:\n{self.text}"

    def wait_for(self, pattern):
        self.wait_until(lambda: re.search(pattern, self.text, re.MULTILINE))

    def settle(self, seconds=0.5):
        """Programs take keys that come in a burst as pasted text."""
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline)

    def press(self, keys):
        self._child.send(keys)

    def enter(self, line):
        self.press(line)
        self.wait_for(re.escape(line))
        self.settle()
        self.press("\r")

    def resize(self, lines, columns):
        self._screen.resize(lines, columns)
        self._child.setwinsize(lines, columns)

    def quit_with(self, line):
        """Where a menu of completions is open, Enter may only close that."""
        self.enter(line)
        for _ in range(PATIENCE_SECONDS // 2):
            again = time.monotonic() + 2
            while time.monotonic() < again:
                if not self._read():
                    return
            self.press("\r")

    def exit_status(self):
        self.wait_until(lambda: not self._read())
        return self._child.wait()

    def changed_modes(self):
        """Those that the output so far leaves other than a shell expects them."""
        last = {}
        for numbers, switch in _PRIVATE_MODE.findall(self.output):
            last |= dict.fromkeys(numbers.split(";"), switch == "h")
        changed = {number for number, is_on in last.items() if is_on != (number in _ON_BY_DEFAULT)}
        pushed = 0
        for direction, count in _KEYBOARD_MODE.findall(self.output):
            pushed = pushed + 1 if direction == ">" else max(0, pushed - int(count or 1))
        if pushed:
            changed.add("kitty keyboard")
        if _OTHER_KEYS_MODE.findall(self.output)[-1:] in (["1"], ["2"]):
            changed.add("xterm keyboard")
        return changed

    def close(self):
        self._child.close(force=True)
