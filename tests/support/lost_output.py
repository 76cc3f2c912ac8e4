"""Running a command whose standard output cannot be written."""

import os

import pytest

WAYS = ("closed", "full", "broken pipe")


def without_output(account, way, *command, errors_too=False):
    if way == "broken pipe":
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "w") as pipe:
            return account.call(*command, stdout=pipe, **{"stderr": pipe} if errors_too else {})
    target = "&-" if way == "closed" else "/dev/full"
    return account.call("sh", "-c", f'exec "$@" >{target} {f"2>{target}" * errors_too}', "sh", *command)


def each_way(names):
    """Each name with each way. Without --thorough, the names take turns at the ways."""
    return [
        pytest.param(name, way, marks=() if (number - turn) % len(WAYS) == 0 else pytest.mark.thorough)
        for number, name in enumerate(names)
        for turn, way in enumerate(WAYS)
    ]
