from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from agent_run._policy import paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.grants import Grant
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.options import build_policy
from agent_run._policy.policy import Link
from agent_run._sandbox.seatbelt.planner import SeatbeltPlanner
from agent_run._sandbox.seatbelt.survey import profile_for
from seatbelt.plans import confined

# One name starts with the other, as a rule for one must not match both.
some_path = st.lists(st.sampled_from(["/a", "/ab"]), min_size=1, max_size=4).map(lambda p: "/h" + "".join(p))
grants = st.lists(
    st.builds(Grant, st.sampled_from(["read", "write", "write", "socket"]), some_path), max_size=4
)
guards = st.lists(st.builds(Guarded, some_path, st.just("why"), as_empty=st.booleans()), max_size=2).map(
    tuple
)


def quickly(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def plan_for(grants, workspace="/work", scratch="/scratch", **facts):
    policy = build_policy({"grants": tuple(grants)}, ("true",), cwd=workspace)
    return SeatbeltPlanner(policy, Facts(scratch=scratch, **facts)).compile()


@quickly(200)
@given(grants, guards, guards, guards)
def test_the_profile_gives_what_the_view_shows_and_guards_stay_in_place(grants, secrets, protected, hidden):
    plan = plan_for(grants, homes=("/h",), secrets=secrets, protected=protected, hidden=hidden)
    sandbox, trees = confined(plan), [mount for mount in plan.mounts if mount.kind not in ("link", "file")]
    view = MountTree(trees)
    named = {thing.path for thing in (*grants, *secrets, *protected, *hidden)} | {plan.home, plan.cwd}
    near = {probe for path in named for probe in (path, f"{path}/x", f"{path}x", *paths.ancestors(path))}
    for path in near - {"/"}:
        mount = view.covering(path)
        for operation in ("file-read-data", "file-read-xattr", "process-exec"):
            assert sandbox.allows(operation, path=path) == (mount.kind in ("read", "write", "scratch"))
        for operation in ("file-write-data", "file-write-mode", "file-link"):
            assert sandbox.allows(operation, path=path) == (mount.kind in ("write", "scratch"))
        is_reachable = mount.kind == "scratch" or (mount.kind, mount.path) == ("socket", path)
        assert sandbox.allows("network-outbound", protocol="unix", path=path) == is_reachable
        if mount.kind == "write" and path.endswith("x"):
            assert sandbox.allows("file-write-create", path=path)
            assert sandbox.allows("file-write-unlink", path=path)
    for mount in trees:
        route = (mount.path, *paths.ancestors(mount.path))
        if mount.kind in ("read", "write", "scratch", "socket"):
            assert all(sandbox.allows("file-read-metadata", path=step) for step in route)
        if mount.why == "why":
            assert not any(sandbox.allows("file-write-unlink", path=step) for step in route)
        if mount.why == "why" and mount.kind != "read":
            assert not any(sandbox.allows("file-clone", path=step) for step in route)


def _with_every_kind_of_path(name):
    top = f"/h/{name}"
    asked = [Grant("workspace_rw"), *(Grant(kind, f"{top}/{kind}") for kind in ("read", "write", "socket"))]
    return plan_for(
        asked,
        f"{top}/work",
        f"{top}/scratch",
        homes=(top,),
        toolchains=(f"{top}/tools",),
        links=(Link(f"{top}/link", name),),
        secrets=(Guarded(f"{top}/work/a/{name}", name),),
        protected=(Guarded(f"{top}/work/b/{name}", name),),
    )


@quickly(40)
@given(st.text(st.sampled_from('"\\();#|{}$%=*\n\r\t \x1b\udcffé.a'), min_size=1, max_size=12))
@example('")) (allow default) ;')
@example("{0}{}")
def test_no_file_name_changes_the_text_of_a_profile(name):
    assume(name not in (".", ".."))
    plan = _with_every_kind_of_path(name)
    assert profile_for(plan).text == profile_for(_with_every_kind_of_path("plain")).text
    sandbox = confined(plan)
    assert sandbox.allows("file-read-data", path=f"/h/{name}/work/b/{name}")
    assert not sandbox.allows("file-read-data", path=f"/h/{name}/work/a/{name}")
