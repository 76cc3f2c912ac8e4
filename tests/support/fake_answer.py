"""Runs a command under a seccomp filter that answers one system call itself, with an errno or with 0."""

import os

from support.installation import CHECKOUT

_NUMBERS = {"landlock_add_rule": (445, 445), "seccomp": (317, 277)}
_PROGRAM = """
import os, sys
sys.path.append(sys.argv[1])
from like_docker import *
answer = instruction(RETURN, SECCOMP_RET_ERRNO | int(sys.argv[3]))
allow = instruction(RETURN, SECCOMP_RET_ALLOW)
install([instruction(LOAD, NUMBER), *when(IF_EQUAL, int(sys.argv[2]), answer), allow])
os.execvp(sys.argv[4], sys.argv[4:])
"""


def answering(account, call, answer):
    """The words to put before the command."""
    number = _NUMBERS[call][os.uname().machine == "aarch64"]
    return [account.python, "-IBS", "-c", _PROGRAM, str(CHECKOUT / "vagrant"), str(number), str(answer)]
