"""Ten times the job takes about ten times the steps. Steps are counted, so a busy machine changes nothing."""

import os
import random
import re
import sys

import pytest
from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.grants import Grant, parse_grants
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.narrowing import excess
from agent_run._policy.options import build_policy
from agent_run._policy.policy import Ceiling
from agent_run._policy.snapshot_scope import scope_of
from agent_run._sandbox.host.hide_patterns import match_hide_patterns
from agent_run._sandbox.host.workspace import Search
from agent_run._sandbox.landlock.planner import LandlockPlanner
from agent_run._sandbox.namespaces.planner import NamespacesPlanner


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def policy_with(grants):
    return build_policy(
        {"workspace": "/work", "grants": tuple(grants)}, ("true",), cwd="/work", profile_name=None
    )


@pytest.mark.parametrize("planner", [NamespacesPlanner, LandlockPlanner])
@pytest.mark.parametrize("kind", ["read", "write"])
def test_a_plan_grows_with_its_grants_and_guards(planner, kind):
    def plan_for(count):
        trees = [f"/data/{number}" for number in range(count)]
        policy = policy_with(Grant(kind, tree) for tree in trees)
        facts = Facts(
            scratch="/scratch" if planner is LandlockPlanner else "",
            landlock_abi=6,
            secrets=tuple(Guarded(f"{tree}/.env", "a secret", is_secondary=True) for tree in trees),
            protected=tuple(Guarded(f"{tree}/.git/hooks", "executed") for tree in trees),
            repositories=tuple(trees),
        )
        plan = planner(policy, facts).compile()
        scope_of(policy, plan, facts)
        can_hide = planner is NamespacesPlanner or kind == "read"
        assert sum(mount.why == "a secret" for mount in plan.mounts) == count * can_hide

    assert lines_run(lambda: plan_for(300)) < 11 * lines_run(lambda: plan_for(30))


@pytest.mark.parametrize("spelling", ["write:/data/{}", "network:host{}.example", "network:*.site{}.example"])
def test_the_check_against_a_token_grows_with_the_grants(spelling):
    def steps(count):
        *held, other = (parse_grants(spelling.format(number))[0] for number in range(count))
        ceiling, found = Ceiling("/work", tuple(held)), []
        lines = lines_run(lambda: found.append(excess(ceiling, "/work", [*held, other])))
        assert found == [f"the grant {other}"]
        return lines

    assert steps(300) < 11 * steps(30)


def test_a_changed_policy_forgets_what_was_worked_out_for_the_old_one():
    policy = policy_with([Grant("write", "/a")])
    policy.writable.append("/c")
    assert policy.writable == ["/a"] and not policy.has("read")
    changed = replace(policy, grants=(Grant("read", "/b"),))
    assert (changed.writable, changed.readable, changed.has("read")) == ([], ["/work", "/b"], True)


def test_the_indexes_of_paths_agree_with_comparing_each():
    chance = random.Random(0)

    def a_path():
        return "/" + "/".join(chance.choices(["a", "ab", "b"], k=chance.randrange(4)))

    view, present = MountTree(), {}
    for _ in range(300):
        if (path := a_path()) in present and chance.random() < 0.6:
            view.remove([view.covering(path)])
            del present[path]
        else:
            view.put(path, "read", "")
            present[path] = None
        trees, asked = paths.Trees(present), a_path()
        inside = [path for path in present if paths.within(path, asked)]
        assert (trees.hold(asked), trees.inside(asked)) == (paths.within_any(asked, present), inside)
        assert [mount.path for mount in view.beneath(asked)] == [path for path in inside if path != asked]


def make_folders(top, count):
    for number in range(count):
        (top / f"d{number}").mkdir(parents=True)
        (top / f"d{number}/secret{number}.txt").touch()
    return str(top)


# Globs at any depth must meet every name, but do so in groups. One by one, the growth would be 100.
@pytest.mark.parametrize(
    ("pattern", "growth"), [("secret{}.txt", 11), ("d{}/*.txt", 15), ("secret{}.t*", 25)]
)
def test_hiding_grows_with_its_patterns_and_folders(tmp_path, pattern, growth):
    def steps(count):
        top, found = make_folders(tmp_path / str(count), count), []
        patterns = [pattern.format(number) for number in range(count)]
        re.purge()
        lines = lines_run(lambda: found.extend(match_hide_patterns(patterns, top)))
        assert sorted(found) == sorted(f"{top}/d{number}/secret{number}.txt" for number in range(count))
        return lines

    assert steps(300) < growth * steps(30)


def test_a_search_grows_with_its_trees(tmp_path):
    def steps(count):
        top = make_folders(tmp_path / str(count), count)
        return lines_run(lambda: Search([f"{top}/{name}" for name in os.listdir(top)], caller={}))

    assert steps(300) < 11 * steps(30)


def test_a_crowded_directory_is_searched_whole_and_only_once(tmp_path, monkeypatch):
    tree, cache = tmp_path / "tree", tmp_path / "cache"
    for folder in (tree, cache):
        folder.mkdir()
    secrets = [str(tree / f".env.{number}") for number in range(20)]
    (first := tree / "first").touch()
    for path in (*secrets, *(tree / str(number) for number in range(5000))):
        os.link(first, path)
    monkeypatch.setattr("agent_run._sandbox.host.tree_index._settled", lambda change_time, now: change_time)
    assert Search([str(tree)], caller={}, cache=str(cache)).secrets() == sorted(secrets)
    monkeypatch.setattr(os, "scandir", None)
    assert Search([str(tree)], cache=str(cache), reads_settings=False).secrets() == sorted(secrets)
