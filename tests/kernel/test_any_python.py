"""What must not depend on how Python was built. scripts/test-pythons runs these on builds that lack much."""

import ast
import json

import pytest

from support.account import CODING, succeeded, wait_until
from support.installation import CHECKOUT

C_MODULES = {
    "_signal",
    "_socket",
    "errno",
    "fcntl",
    "os",
    "resource",
    "select",
    "signal",
    "socket",
    "termios",
}
ONLY_ON_A_MAC = {"fcntl.F_FULLFSYNC"}


def _names_used(path):
    tree = ast.parse(path.read_text())
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in C_MODULES & imported:
            yield f"{node.value.id}.{node.attr}"


def test_this_python_has_every_name_that_the_source_uses(me):
    sources = [path for path in (CHECKOUT / "launcher").rglob("*.py") if "kqueue" not in path.read_text()]
    used = {name for path in sources for name in _names_used(path)} - ONLY_ON_A_MAC
    assert "os.splice" in used
    code = "import json, sys; print(*(n for n in json.load(sys.stdin) "
    code += "if not hasattr(__import__(n.split('.')[0]), n.split('.')[1])))"
    assert succeeded(me.call("python", "-c", code, input=json.dumps(sorted(used)))).split() == []


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_the_proxy_the_hook_and_the_switch_work(me, isolation):
    hook = me.outside / "hook-ran"
    options = ("--isolation", isolation, "--grant", "network:example.com", "--on-stop", f"touch {hook}")
    run_id = me.detach(*CODING, *options, "--", "sleep", "60")
    assert me.ctl_json("off")["stopped"] == [run_id]
    wait_until(hook.exists)


def test_the_api_passes_input_and_large_requests(me):
    me.check("""
        with agent_run.Sandbox(grants=["subprocess"]) as box:
            assert box.exec(["cat"], input=b"in memory").stdout == b"in memory"
            assert len(box.exec(["sh", "-c", "echo $BIG"], env={"BIG": "x" * 50_000}).stdout) == 50_001
    """)


@pytest.mark.parametrize("command", ["doctor", "drill"])
def test_the_self_checks_pass(me, command):
    succeeded(me.ctl(command))
