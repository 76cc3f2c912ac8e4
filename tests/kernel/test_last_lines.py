"""What a run in the foreground says about its denials when it ends."""

import os
import pty

import pytest

from support.account import succeeded

# The proxy refuses these by name, so nothing is looked up or dialled.
FETCH = """
import sys, urllib.request
for host in sys.argv[1:]:
    if host == "wait":
        print(flush=True), input()
        continue
    try:
        urllib.request.urlopen(f"http://{host}/")
    except OSError:
        pass
"""
WITH_PROXY = ("--grant", "network:granted.example")


def fetching(*hosts):
    return (*WITH_PROXY, "--", "python", "-c", FETCH, *hosts)


def test_denied_hosts_are_listed_with_their_flags(me, backend):
    profile = me.write(me.outside / "profile.toml", 'expected_denials = ["telemetry.example"]')
    hosts = ("a.example", "telemetry.example", "b.example:8080", "a.example")
    assert me.run("--profile", profile, *backend, *fetching(*hosts)).stderr.splitlines()[-2:] == [
        "agent-run: the run was denied 2 hosts: a.example:80, b.example:8080",
        "agent-run: to allow them, add: --grant network:a.example --grant network:b.example:8080",
    ]


def test_the_list_is_bounded(me):
    listed, flags = me.run(*fetching(*(f"h{n}.example" for n in range(120)))).stderr.splitlines()[-2:]
    assert "h9.example:80 and more. See: agent-ctl events" in listed and flags.count("--grant") == 10


def test_a_host_that_was_allowed_afterwards_is_not_listed(me):
    wrapper, run = me.start(*fetching("x.a.example", "b.example", "wait"), stdin=-1)
    succeeded(me.ctl("allow", run["id"], "network:*.a.example"))
    assert (
        wrapper.communicate("\n")[1].splitlines()[-1]
        == "agent-run: to allow it, add: --grant network:b.example"
    )


@pytest.mark.parametrize(
    ("script", "is_watched", "is_pointed_to"),
    [
        ("cat ../file", True, True),
        ("cat ../file", False, False),
        ("false", True, False),
        ("cat ../file; :", True, False),
    ],
)
def test_a_person_is_pointed_to_the_trace_where_it_may_help(me, script, is_watched, is_pointed_to):
    master, terminal = pty.openpty()
    streams = {"stdout": terminal, "stderr": terminal} if is_watched else {}
    done = me.run("--grant", "subprocess", "--", "sh", "-c", script, **streams)
    os.write(terminal, b"end\n")
    said = done.stderr or ""
    while "end" not in said:
        said += os.read(master, 4096).decode()
    os.close(master), os.close(terminal)
    assert ("--trace" in said) == is_pointed_to, said
