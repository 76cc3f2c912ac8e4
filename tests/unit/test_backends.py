import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.grants import Grant
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.options import build_policy
from agent_run._sandbox.landlock import syscalls
from agent_run._sandbox.landlock.planner import LandlockPlanner
from agent_run._sandbox.linux.fixes import HostClues, for_namespaces
from agent_run.errors import LaunchError

some_path = st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(
    lambda parts: "/h/" + "/".join(parts)
)
grants = st.lists(st.builds(Grant, st.sampled_from(["read", "write"]), some_path), max_size=4)
secrets = st.lists(st.builds(Guarded, some_path, st.just("why"), as_empty=st.booleans()), max_size=3)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(grants, secrets)
def test_a_landlock_plan_never_needs_a_denial_beneath_a_writable_tree(grants, secrets):
    state = Guarded("/h/a/b", "state", as_empty=True)
    facts = Facts(scratch="/var/tmp/s", homes=("/h",), state=(state,), secrets=(*secrets,))
    policy = build_policy({"grants": tuple(grants)}, ("true",), cwd="/work")
    try:
        plan = LandlockPlanner(policy, replace(facts, landlock_abi=2)).compile()
    except LaunchError:
        return
    writable = [mount.path for mount in plan.mounts if mount.kind == "write"]
    assert all(m.kind == "write" for m in plan.mounts if paths.within_any(m.path, writable))
    view = MountTree(plan.mounts)
    assert not view.shows(state.path)
    assert all(path in plan.listed for path in paths.ancestors(state.path) if view.shows(path))


def _can_both_hold(one, other):
    if one.argument != other.argument or one.mask is other.mask is None:
        return True
    if None in (one.mask, other.mask):  # the low 32 bits decide in the kernel
        least, exact = (one, other) if one.mask is None else (other, one)
        return exact.value >= least.value
    return not (one.value ^ other.value) & one.mask & other.mask


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("abi", [2, 6, 9])
def test_no_call_matches_a_rule_that_denies_and_one_that_brokers(abi, machine):
    brokered = syscalls.to_broker(abi, is_sandbox=True, has_listed=True)
    rules = syscalls.rules(machine, brokered, subprocess=False)
    for one in (rule for rule in rules if rule.verdict == "broker"):
        for other in (rule for rule in rules if rule.syscall == one.syscall and rule.verdict != "broker"):
            assert not all(_can_both_hold(a, b) for a in one.when for b in other.when), (one, other)


def test_ubuntus_fix_names_the_program_as_a_literal():
    restricted = {"kernel.apparmor_restrict_unprivileged_userns": "1"}
    fix = for_namespaces(HostClues(sysctls=restricted, program="/o'dd [dir]/agent-run"))
    (command,) = [line for line in fix.splitlines() if "tee" in line]
    assert '"/o\'dd \\[dir\\]/agent-run" flags=(unconfined) { userns, }' in shlex.split(command)[1]
    assert "docker" not in fix
    assert "user.max_user_namespaces=" in for_namespaces(HostClues(sysctls={"user.max_user_namespaces": "0"}))
