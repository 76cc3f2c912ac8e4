"""Real terminals for a test to type into and look at. Each is a tmux of its own, with a shell in it."""

import contextlib
import itertools
import os
import re
import shlex
import time

from support.account import succeeded, wait_until

# What tmux knows of its terminal's modes.
_MODES = (
    "alternate_on", "cursor_flag", "insert_flag", "keypad_cursor_flag", "keypad_flag", "mouse_any_flag",
    "mouse_sgr_flag", "origin_flag", "wrap_flag", "scroll_region_upper", "scroll_region_lower",
)  # fmt: skip

# A program that puts its terminal in raw mode, and logs its keys to the file `keys`. It draws only when told:
# it runs each file `step.N` that appears, as Python. It never reacts to a signal.
PUPPET = """
import os, select, tty
def out(data): os.write(1, data)
tty.setraw(0)
number = 0
with open("keys", "ab", buffering=0) as keys:
    while True:
        if os.path.exists(step := f"step.{number}"):
            exec(open(step).read())
            os.rename(step, f"done.{number}")
            number += 1
        elif select.select([0], [], [], 0.02)[0]:
            keys.write(os.read(0, 1 << 16))
"""


class Puppet:
    command = "--grant workspace_rw,subprocess -- python puppet.py"

    def __init__(self, account):
        self._account, self._steps = account, 0
        account.write("puppet.py", PUPPET)

    def begin(self, code):
        self._account.write("next", code).rename(self._account.workspace / f"step.{self._steps}")
        self._steps += 1

    def do(self, code):
        self.begin(code)
        self.wait()

    def wait(self):
        wait_until((self._account.workspace / f"done.{self._steps - 1}").exists)

    def draw(self, data):
        self.do(f"out({data!r})")

    def keys(self):
        return (self._account.workspace / "keys").read_bytes()

    def wait_for_keys(self, ending):
        wait_until(lambda: self.keys().endswith(ending))
        return self.keys()


class Window:
    def __init__(self, account, rows=24, columns=100, command="PS1='outer> ' exec bash --norc"):
        self._account = account
        name = account.outside / os.urandom(3).hex()
        self._socket, self._received = f"{name}.tmux", name.with_suffix(".bytes")
        size = ("-x", str(columns), "-y", str(rows))
        record = ("pipe-pane", f"cat >{shlex.quote(str(self._received))}")
        self.tmux("-u", "-f", "/dev/null", "new-session", "-d", *size, "sh", "-c", command, ";", *record)

    def tmux(self, *words):
        return succeeded(self._account.call("tmux", "-S", self._socket, *words))

    def close(self):
        self._account.call("tmux", "-S", self._socket, "kill-server")

    def type(self, keys):
        self.tmux("send-keys", "-H", *(f"{byte:x}" for byte in keys))

    def enter(self, line):
        self.type(line.encode() + b"\r")

    def resize(self, rows, columns):
        self.tmux("resize-window", "-x", str(columns), "-y", str(rows))

    def text(self):
        """With the lines that have scrolled off, and without the breaks in long ones."""
        return self.tmux("capture-pane", "-p", "-J", "-S", "-")

    def picture(self):
        """Each row as pieces of text with their styles, and the cursor's place."""
        rows, style = [], {}
        for line in self.tmux("capture-pane", "-p", "-e").replace("\x0f", "").splitlines():
            cells = []
            for code, character in re.findall(r"\x1b\[([0-9;:]*)m|(.)", line):
                if character:
                    cells.append((" ".join(sorted(style.values())), character))
                else:
                    style = _restyled(style, code)
            while cells and cells[-1][1] == " ":
                cells.pop()
            groups = itertools.groupby(cells, lambda cell: cell[0])
            rows.append([(name, "".join(cell[1] for cell in group)) for name, group in groups])
        return rows, self.tmux("display", "-p", "#{cursor_y},#{cursor_x}")

    def modes(self):
        values = self.tmux("display", "-p", " ".join(f"#{{{name}}}" for name in _MODES))
        return dict(zip(_MODES, values.split(), strict=True))

    def received(self):
        """Every byte that was written to it."""
        with contextlib.suppress(FileNotFoundError):
            return self._received.read_bytes()
        return b""

    def wait_for(self, wanted):
        eventually(lambda: wanted in self.text(), True, self.text)
        return self.text()


def _restyled(style, code):
    """tmux gives each colour a sequence of its own, and clears the other attributes only all at once."""
    if colour := re.fullmatch(r"(3|4|9|10)[0-9](;.*)?", code):
        layer = "text" if colour[1] in ("3", "9") else "ground"
        others = {name: value for name, value in style.items() if name != layer}
        return others if code in ("39", "49") else others | {layer: code}
    kept = {} if code.startswith("0") else style
    return kept | {part: part for part in code.split(";") if part != "0"}


def eventually(read, expected, describe=str):
    """Like wait_until, but a failure shows what was there instead."""
    deadline = time.monotonic() + 60
    while read() != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert read() == expected, describe()


@contextlib.contextmanager
def opening(account):
    """Gives a function that opens a window, and closes them all afterwards."""
    with contextlib.ExitStack() as cleanup:

        def open_window(**options):
            window = Window(account, **options)
            cleanup.callback(window.close)
            if "command" not in options:
                window.wait_for("outer>")
            return window

        yield open_window
