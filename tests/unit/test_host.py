import sys

import pytest

from agent_run._sandbox.host.account import account_home
from agent_run._sandbox.linux import seccomp_compiler
from agent_run._sandbox.linux.cgroups.hierarchy import Hierarchy, locate, problem
from agent_run._sandbox.linux.mount_table import aliases, parse_mount_table
from agent_run._sandbox.namespaces.planner import namespace_rules
from agent_run._state.store import Store
from agent_run.errors import Unenforceable


def table(*mounts):
    return parse_mount_table("".join(f"1 0 {mount}\n" for mount in mounts))


def test_pure_v2_hybrid_container_and_v1_only_hierarchies():
    unified = table(r"0:1 / /my\040cgroups rw shared:9 - cgroup2 cgroup2 rw,nsdelegate")
    assert locate(unified, "0::/user.slice/a:b\n") == Hierarchy("/my cgroups/user.slice/a:b", {})
    v1 = ("0:2 / /c/cpu rw - cgroup cgroup rw,cpu,cpuacct", "0:3 /box /c/memory rw - cgroup cgroup rw,memory")
    hybrid = table(*v1, "0:1 / /c/unified rw - cgroup2 cgroup2 rw")
    membership = "3:memory:/box/job\n2:cpu,cpuacct:/\n0::/\n"
    assert locate(hybrid, membership) == Hierarchy("/c/unified", {"memory": "/c/memory/job", "cpu": "/c/cpu"})
    assert "no cgroup v2" in problem(locate(table(*v1), membership))
    assert locate(unified, "0::/../elsewhere\n").unified is None


def test_bind_mounts_show_a_directory_under_other_names():
    mounts = table(
        "8:1 / / rw - ext4 disk rw",
        "8:1 /home/a /srv/a rw - ext4 disk rw",
        "8:1 /home/a/state/live /live rw - ext4 disk rw",
        "8:2 /home /other rw - ext4 disk rw",
    )
    assert aliases("/home/a/state", mounts) == ["/srv/a/state", "/live"]


def test_only_agent_run_home_moves_the_state(monkeypatch):
    monkeypatch.delenv("AGENT_RUN_HOME")
    monkeypatch.setenv("HOME", "/elsewhere")
    monkeypatch.setenv("XDG_STATE_HOME", "/elsewhere")
    assert Store().root == f"{account_home()}/.local/state/agent-run"


def test_the_filter_cache_is_keyed_by_the_rules_and_survives_damage(tmp_path):
    strict, loose = (namespace_rules(subprocess=allowed) for allowed in (False, True))
    compiled = seccomp_compiler.compiled_filter(strict, str(tmp_path))
    (cached,) = tmp_path.iterdir()
    assert seccomp_compiler.compiled_filter(loose, str(tmp_path)) != compiled
    (other,) = set(tmp_path.iterdir()) - {cached}
    for damage in (b"", cached.read_bytes()[:-60] + bytes(60), other.read_bytes()):
        cached.write_bytes(damage)
        seccomp_compiler.compiled_filter.cache_clear()
        assert seccomp_compiler.compiled_filter(strict, str(tmp_path)) == compiled


def test_a_missing_libseccomp_is_named_with_its_package(monkeypatch):
    monkeypatch.delitem(sys.modules, "pyseccomp", raising=False)
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(Unenforceable, match="libseccomp2"):
        seccomp_compiler.compile_filter(namespace_rules(subprocess=True))
