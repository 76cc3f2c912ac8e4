"""A socket in the state directory is reached however long its path is."""

import os
import socket
import tempfile

import pytest

from agent_run._sandbox.posix.wire import new_socket
from agent_run._sandbox.system import caller


@pytest.mark.parametrize("length", [103, 104, 107, 108, 200])
@pytest.mark.parametrize("letter", ["a", "é"])
def test_connect_on_either_side_of_the_longest_address(length, letter):
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        whole, rest = divmod(length - len(f"{base}//s"), len(letter.encode()))
        os.mkdir(directory := f"{base}/{letter * whole}{'a' * rest}")
        with socket.socket(fileno=new_socket().detach()) as listener:
            with caller.short_path(f"{directory}/s") as address:
                listener.bind(address)
            listener.listen()
            with os.fdopen(caller.connect(f"{directory}/s"), "wb", 0) as ours, listener.accept()[0] as theirs:
                ours.write(b"hello")
                assert theirs.recv(5) == b"hello"
