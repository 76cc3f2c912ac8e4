"""Ordinary work works, and what cannot be enforced is refused."""

import json
from pathlib import Path

from guarantees.table import SECONDARY
from support.account import SECRET, succeeded

_THREADS = """
import threading
done, started = threading.Event(), 0
try:
    while started < 30:
        threading.Thread(target=done.wait).start()
        started += 1
except RuntimeError:
    pass
done.set()
print(started)
"""


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (125, ""), done.stderr
    reason = done.stderr.splitlines()[-1]
    assert reason.startswith("agent-run: ") and all(word in reason for word in words), reason
    assert ". " in reason and "AGENT_RUN_DEBUG" not in reason, "a second sentence should give the fix"


def test_a_build_and_a_commit(account, variant, needs):
    for program in ("make", "cc", "git"):
        needs(program)
    account.write(account.home / ".gitconfig", "[user]\nname = Ada\nemail = ada@example.com\n")
    account.write("hello.c", 'int puts(const char *);\nint main(void) { puts("built"); return 0; }\n')
    account.write("Makefile", "hello: hello.c\n\tcc -o hello hello.c\n\ttouch hello\n")
    script = "make -s; ./hello; git init -q; git add -A; git commit -qm first"
    assert succeeded(account.run_shell(script, *variant.options)) == "built\n"
    assert account.shell("git log --format=%an; git ls-files").split() == [
        "Ada",
        "Makefile",
        "hello",
        "hello.c",
    ]


def test_a_sandbox(account, variant, outside=None):
    caller = account.write(
        account.outside / "caller.py", Path(__file__).with_name("sandbox_caller.py").read_bytes()
    )
    done = account.call("python", "-Werror", caller, variant.isolation, caller)
    seen = json.loads(succeeded(done))
    denials = {"namespaces": "ENOENT", "landlock": "EACCES", "seatbelt": "EPERM"}
    assert seen.pop("outside") == (outside or denials[variant.backend])
    assert seen == {
        "exec": ["crashed", 3, "in", "err\n"],
        "files": ["text", "text"],
        "timeout": ["limit-exceeded", "timeout", True],
        "alive": {"doomed": False, "spared": True},
        # Under Seatbelt each command has a profile of its own, and so cannot signal another.
        "later command": ["0\n" if variant.backend == "seatbelt" else "1\n", ""],
        "alive after close": False,
    }
    assert (account.workspace / "deep/note").read_text() == "text"
    said = [any(name in line for name in SECONDARY) for line in done.stderr.splitlines()]
    assert said == ([] if variant.backend == "namespaces" else [True]), done.stderr


def test_a_limit_is_enforced_or_refused(account, variant):
    done = account.run_python(_THREADS, *variant.options, "--pids", "10")
    if done.returncode == 0:
        assert 0 < int(done.stdout) < 10
    else:
        assert_refused(done, "--pids")


def test_hide_inside_an_allowed_tree_is_enforced_or_refused(account, variant):
    account.write("key.pem", SECRET)
    account.write("note", "plain")
    done = account.run(*variant.options, "--hide", "*.pem", "cat", "note", "key.pem")
    if variant.backend == "landlock":
        assert_refused(done, "--hide")
    else:
        denial = "Permission denied" if variant.backend == "namespaces" else "Operation not permitted"
        assert (done.returncode, done.stdout) == (1, "plain") and f"key.pem: {denial}" in done.stderr


def test_state_inside_a_writable_tree_is_closed_or_refused(account, variant):
    account.state = account.workspace / "var/state"
    account.environment["AGENT_RUN_HOME"] = str(account.state)
    script = (
        "for change in 'touch var/state/new' 'mv var/state var/moved' 'mv var moved' 'touch var/beside'; do "
    )
    script += "if $change; then echo $change; fi; done"
    done = account.run_shell(script, *variant.options)
    if variant.backend == "landlock":
        assert_refused(done, "AGENT_RUN_HOME")
    else:
        assert succeeded(done) == "touch var/beside\n"
        assert [path.name for path in account.state.iterdir()] == ["v1"]
