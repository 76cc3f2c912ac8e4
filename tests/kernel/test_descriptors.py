"""Process substitution: a run gets the descriptors that its command line names, and only harmless ones."""

import os
import socket

import pytest

from support.account import SECRET, succeeded, wait_until


@pytest.fixture
def bash(user, backend):
    """Runs a script in which `run` is agent-run."""

    def call(script, **options):
        prelude = f'run() {{ agent-run {" ".join(backend)} --grant subprocess "$@"; }}\n'
        return user.call("bash", "-ec", prelude + script, **options)

    return call


def said(done):
    return [
        line for line in done.stderr.splitlines() if line.startswith("agent-run:") and " lacks " not in line
    ]


@pytest.mark.parametrize(
    "script",
    [
        "run -- cat <(echo hi)",
        "echo hi | run -- dd status=none of=>(cat)",
        "echo hi | run -- grep --file=<(echo h)",
        "echo hi | run -- grep -f<(echo h)",
        "run -- cat /proc/self/fd/11 11< <(echo hi)",  # as zsh writes it
        "run -- sh -c 'cat /dev/fd/3' 3<<<hi",
        "run --env LIST=<(echo hi) -- sh -c 'cat $LIST'",
        "run -- sh -c 'echo no >/dev/fd/3; echo hi' 3>/dev/null",
        "run -- sh -c 'echo hi >/dev/fd/3' 3>../log; cat ../log",
        "run -- sh -c 'echo hi | cat /dev/fd/9 9<&0'",  # the script's own, so there is nothing to say
    ],
)
def test_a_named_descriptor_works(bash, script):
    done = bash(script)
    assert (succeeded(done), said(done)) == ("hi\n", [])


def test_each_keeps_its_number_whichever_the_launcher_uses(bash):
    numbers = range(3, 40)
    opened = " ".join(f"{number}<<<{number}" for number in numbers)
    done = bash(f"run -- cat {' '.join(f'/dev/fd/{number}' for number in numbers)} {opened}")
    assert succeeded(done).split() == list(map(str, numbers))
    assert bash("run -- absent /dev/fd/{3..9} " + opened).returncode == 127


def test_no_other_descriptor_comes_along(bash):
    """Neither one that the caller left open, nor one of the launcher's that the command line names."""
    names = " ".join(f"/dev/fd/{number}" for number in (*range(3, 30), 211))
    done = bash(f"run -- sh -c 'ls /proc/$$/fd' {names} 7<<<named 40<<<other")
    assert succeeded(done).split() == ["0", "1", "2", "7"]


def test_a_prompt_cannot_ask_for_a_file_that_the_caller_has_open(user, bash):
    """A pipe can be named in a sentence, as in "review "<(git diff)."""
    user.write("agent", "#!/bin/sh\ncat /dev/fd/4; echo forged >&3; true", 0o755)
    agent = "./agent 'see /dev/fd/3 and /dev/fd/4' 3>>../log 4< <(echo hi); cat ../log"
    done = bash(f"run --env 'TASK=read /dev/fd/3' -- {agent}")
    (line,) = said(done)
    assert succeeded(done) == "hi\n" and line.endswith("--env FILE=/dev/fd/3")
    assert succeeded(bash(f"run --env FILE=/dev/fd/3 -- {agent}")) == "hi\nforged\n"


def test_a_file_that_is_open_for_reading_cannot_be_changed(user, bash):
    file = user.write(user.outside / "input", "text\n")
    before = file.stat()
    script = "cat /dev/fd/3; echo changed >/dev/fd/3; chmod 777 /dev/fd/3; touch /dev/fd/3; cat /dev/fd/3"
    assert succeeded(bash(f"run -- sh -c '{script}' 3<{file}")) == "text\n" * 2
    assert (file.read_text(), file.stat().st_ctime_ns) == ("text\n", before.st_ctime_ns)


def test_a_file_that_is_open_for_writing_cannot_be_read(user, bash):
    file = user.write(user.outside / "log", SECRET)
    done = bash(f"run -- cat /dev/fd/3 3>>{file}")
    assert (done.returncode, done.stdout) == (1, "") and "Permission denied" in done.stderr


@pytest.mark.parametrize("kind", ["directory", "socket", "neither", "over 64 MiB"])
def test_any_other_kind_is_closed_and_named(user, backend, kind):
    file = user.write(user.outside / "file", SECRET)
    os.truncate(file, 65 << 20)
    number = {
        "directory": lambda: os.open(user.outside, os.O_RDONLY),
        "socket": lambda: socket.socket(socket.AF_UNIX).detach(),
        "neither": lambda: os.open(file, os.O_PATH),
        "over 64 MiB": lambda: os.open(file, os.O_RDONLY),
    }[kind]()
    try:
        done = user.run(*backend, "test", "-e", f"/dev/fd/{number}", pass_fds=[number])
    finally:
        os.close(number)
    (line,) = said(done)
    assert done.returncode == 1 and f"descriptor {number} " in line and kind in line


def test_a_detached_run_keeps_them(user, bash):
    """The pipe is written to only after the launch has returned."""
    user.shell("mkfifo ../go")
    bash("run --detach -- cp <(timeout 60 cat ../go 2>&-) >(exec cat >../copy 2>&-) >/dev/null 2>&1")
    user.shell("echo late >../go")
    wait_until(lambda: (user.home / "copy").read_text() == "late\n")


def test_they_work_beside_a_terminal(user, bash):
    line = "agent-run -- cat /dev/fd/{3..12} " + " ".join(f"{number}<<<{number}" for number in range(3, 13))
    expected = list(map(str, range(3, 13)))
    in_a_terminal = user.call("script", "-qec", line, "/dev/null", env={"SHELL": "/bin/bash"})
    assert succeeded(in_a_terminal).split() == expected
    run = succeeded(bash(line.replace("agent-run", "run --detach --tty"))).strip()
    assert succeeded(user.ctl("attach", run)).split() == expected


def test_a_restart_reads_a_file_again_and_is_told_of_a_used_pipe(user, bash):
    user.write("input", "file\n")
    restart = "--restart on-crash --backoff 0.01"
    script = "cat /dev/fd/3 /dev/fd/4; test $AGENT_RUN_ATTEMPT = 2"
    done = bash(f"run {restart} -- sh -c '{script}' 3<input 4< <(echo pipe)")
    assert succeeded(done).split() == ["file", "pipe", "file"]
    assert [line.split()[1] for line in said(done) if "is a pipe" in line] == ["/dev/fd/4"]


def test_a_sub_agent_is_told_that_it_gets_none(bash):
    done = bash("run --grant delegate -- bash -c 'agent-run -- cat <(echo hi)'")
    assert done.returncode == 1 and any("descriptor 63 " in line for line in said(done)), done.stderr
