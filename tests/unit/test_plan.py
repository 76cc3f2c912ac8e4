import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._policy import paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.grants import Grant
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.options import build_policy
from agent_run._sandbox.namespaces.planner import NamespacesPlanner
from agent_run.errors import PolicyError, Unenforceable

STATE, CODE, HIDDEN = "/h/a/b", "/h/b/a", "/h/c/c"
some_path = st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(
    lambda parts: "/h/" + "/".join(parts)
)
grants = st.lists(st.builds(Grant, st.sampled_from(["read", "write"]), some_path), max_size=4)
guards = st.lists(st.builds(Guarded, some_path, st.just("why")), max_size=3).map(tuple)


def plan_for(facts, **said):
    return NamespacesPlanner(build_policy(said, ("true",), cwd="/work"), facts).compile()


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(grants, guards, guards, st.lists(some_path, max_size=2).map(tuple))
def test_no_mix_of_grants_opens_the_leash_or_more_than_was_granted(grants, secrets, protected, toolchains):
    facts = Facts(
        homes=("/h",),
        state=(Guarded(STATE, "state"),),
        launcher=(Guarded(CODE, "code"),),
        hidden=(Guarded(HIDDEN, "hidden"),),
        secrets=secrets,
        protected=protected,
        toolchains=toolchains,
    )
    try:
        plan = plan_for(facts, grants=tuple(grants))
    except PolicyError:
        assert any(
            paths.within(grant.path, STATE) or (grant.kind == "write" and paths.within(grant.path, CODE))
            for grant in grants
        )
        return
    view, writable = MountTree(plan.mounts), [grant.path for grant in grants if grant.kind == "write"]
    for probe in ("", "/a", "/b/c", "/x"):
        assert not view.shows(STATE + probe) and not view.shows(HIDDEN + probe)
        assert view.covering(CODE + probe).kind != "write"
    for secret in secrets:
        assert secret.path in [grant.path for grant in grants] or not view.shows(secret.path)
    for guarded in protected:
        assert guarded.path in writable or view.covering(guarded.path).kind != "write"
    for mount in plan.mounts:
        assert mount.kind != "write" or paths.within_any(mount.path, writable)
        assert not (mount.create and view.shows(paths.parent(mount.path))), "a placeholder on the host"


def test_a_limit_or_strict_without_a_cgroup_is_refused_with_the_fix():
    facts = Facts(cgroup_problem="there is none. Do this")
    assert plan_for(facts).missing == ("cgroup",)
    for said in ({"memory": 1 << 30}, {"pids": 5}, {"cpus": 1.0}, {"strict": True}):
        with pytest.raises(Unenforceable, match="Do this"):
            plan_for(facts, **said)


def test_an_old_landlock_is_reported_where_it_matters():
    assert plan_for(Facts(landlock_abi=1)).landlock_abi == 0
    assert not plan_for(Facts(landlock_abi=5)).warnings
    assert plan_for(Facts(landlock_abi=5), grants=(Grant("network"),)).warnings
    assert not plan_for(Facts(landlock_abi=6), grants=(Grant("network"),)).warnings
