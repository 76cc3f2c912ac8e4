"""Under landlock, a run opens its own terminals by name, as musl's openpty does, and nobody else's."""

import os

import pytest

from support.account import succeeded

OPEN_BY_NAME = """
import errno, os, sys
master, terminal = os.openpty()
try:
    opened = os.open(sys.argv[1] or os.ttyname(terminal), os.O_RDWR | os.O_NOCTTY)
except OSError as error:
    sys.exit(print(errno.errorcode[error.errno]))
os.write(opened, b"x")
print(os.read(master, 1).decode())
"""


@pytest.mark.parametrize("options", [(), ("--private-tmp",)])
def test_only_its_own_terminal_opens_by_name(user, options):
    def open_by_name(name):
        return succeeded(
            user.run("--isolation", "landlock", *options, "--", "python", "-c", OPEN_BY_NAME, name)
        )

    master, terminal = os.openpty()
    try:
        os.fchown(terminal, user.uid, -1)
        assert open_by_name("") == "x\n"
        assert open_by_name(os.ttyname(terminal)) == "EACCES\n"
        assert open_by_name("/dev/pts/") == "EISDIR\n"
    finally:
        os.close(master)
        os.close(terminal)
