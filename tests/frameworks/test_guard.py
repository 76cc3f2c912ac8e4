"""What `guard` promises, for all four frameworks."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from agent_run import PolicyError, Sandbox, SandboxClosed, SwitchedOff, switch
from agent_run._state.store import Store
from agent_run.guest import Refused
from frameworks import loops
from frameworks.common import example
from frameworks.loops import USAGE, SampleEnded, Script
from frameworks.operating import a_person, ctl, spent, states

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture(params=["openai_agents", "pydantic_ai", "deepagents", "inspect"])
def drive(request):
    return getattr(loops, request.param)


@pytest.fixture(params=[pytest.param("plain", marks=pytest.mark.thorough), "streamed", "delegated"])
def manner(request):
    return {} if request.param == "plain" else {request.param: True}


def ends_with(drive, error, words):
    return pytest.raises(SampleEnded if drive is loops.inspect else error, match=words)


def test_turns_and_tokens_are_counted_once(drive, manner, box):
    drive(script := Script(2), box, **manner)
    calls = 5 if "delegated" in manner else 3
    kinds = {kind: count * calls for kind, count in USAGE.items()}
    assert script.tool_calls == 2
    assert spent(box) == {"turns": calls, "requests": calls, "tokens": 110 * calls, **kinds}


@pytest.mark.parametrize(("during", "tool_calls"), [("on_model", 1), ("on_tool", 2)])
def test_nothing_is_called_after_off(drive, manner, box, during, tool_calls):
    script = Script(**{during: {2: switch.off}})
    with ends_with(drive, SwitchedOff, "toggle-killed"):
        drive(script, box, **manner)
    assert (script.model_calls, script.tool_calls) == (2, tool_calls)


@pytest.mark.parametrize(
    ("budget", "calls"),
    [
        ("turns=2", (2, 2)),
        ("tool:act=1", (2, 1)),
        pytest.param("tokens=200", (2, 1), marks=pytest.mark.thorough),
    ],
)
def test_a_budget_ends_the_loop(drive, budget, calls):
    with Sandbox(budget=[budget]) as box, ends_with(drive, SandboxClosed, f"limit-exceeded.*{budget}"):
        drive(script := Script(), box)
    assert (script.model_calls, script.tool_calls) == calls


def test_a_budget_in_dollars_prices_the_tokens_by_the_models_name(drive):
    """At this model's list prices, a call costs 60 * 2.50 + 40 * 1.25 + 10 * 10 millionths of a dollar."""
    with Sandbox(budget={"usd": 0.0005}) as box, ends_with(drive, SandboxClosed, "usd=0.0005"):
        drive(script := Script(model_name="gpt-4o"), box)
    assert (script.model_calls, spent(box)["usd"]) == (2, 0.0006)


def test_a_standing_budget_spans_loops():
    ctl("budget", "set", "--tenant", "acme", "turns=3/1d")
    with Sandbox(tenant="acme") as box:
        loops.pydantic_ai(Script(1), box)
    with Sandbox(tenant="acme") as box, pytest.raises(SandboxClosed, match="turns=3"):
        loops.pydantic_ai(script := Script(), box)
    assert (script.model_calls, script.tool_calls, spent(box)["tokens"]) == (1, 1, 110)
    assert json.loads(ctl("show", box.run_id, "--json"))["outcome"] == "limit-exceeded"


def test_tier_3_waits_for_approval_and_off_parks_it(drive, manner, box):
    script = Script()
    with a_person(script, "approve", "off") as asked, ends_with(drive, SwitchedOff, "toggle-killed"):
        drive(script, box, tiers={"act": 3}, **manner)
    assert asked == [("act", {"to": "ada"}, 0), ("act", {"to": "ada"}, 1)]
    assert (script.tool_calls, states(box)) == (1, ["done", "parked"])


def test_a_denied_tool_is_not_called(drive, box):
    script = Script(1)
    ending = pytest.raises(Refused) if drive is loops.openai_agents else contextlib.nullcontext()
    with a_person(script, "deny"), ending:
        drive(script, box, tiers={"*": 3})
    assert (script.tool_calls, states(box)) == (0, ["failed"])
    assert drive is loops.openai_agents or "the tool was not called" in script.shown


def test_a_tool_that_times_out_leaves_its_effect_unknown(drive, box):
    def time_out():
        raise TimeoutError

    with contextlib.suppress(TimeoutError):  # some frameworks tell the model instead
        drive(Script(1, on_tool={1: time_out}), box, tiers={"act": 2})
    assert states(box) == ["unknown"]


@pytest.mark.parametrize("tiers", [["act"], {"act": 4}, {"act": "3"}, {"act": True}, {3: 3}])
def test_bad_tiers_are_refused(tiers):
    from agent_run import AsyncSandbox
    from agent_run.integrations.pydantic_ai import guard

    with pytest.raises(PolicyError, match="tiers"):
        guard(AsyncSandbox(), tiers=tiers)


def test_a_misspelt_name_in_tiers_does_not_let_its_tool_run(drive, box):
    with pytest.raises(Exception, match=r"tiers names .Actt., but the agent called .act."):
        drive(script := Script(1), box, tiers={"Actt": 3, "*": 1})
    assert script.tool_calls == 0


def test_which_names_are_slips():
    from agent_run.integrations._guard import is_a_slip

    assert all(is_a_slip(name, "send_email") for name in ("send_emial", "sendEmail", "send-mail"))
    assert not is_a_slip("github_close_issues", "github_list_issues")
    assert not is_a_slip("ln", "ls")


def test_a_call_that_outlasts_the_sandbox_is_priced_for_a_standing_budget(box):
    ctl("budget", "set", "usd=1/1d")
    with pytest.raises(SwitchedOff):
        loops.pydantic_ai(Script(on_model={1: switch.off}, model_name="gpt-4o"), box)
    with Store() as store:
        assert [found.fields()["spent"] for found in store.budgets.all()] == [0.0003]


def test_the_first_example():
    def send_email(to: str):
        script.act(to)

    names = {"model": loops.pydantic_model(script := Script(1), "send_email"), "send_email": send_email}
    with a_person(script, "approve"):
        exec(example("Putting a loop under the switch", "loops"), names)
    assert script.tool_calls == 1


def test_the_example_of_a_loop_of_your_own():
    replies = (SimpleNamespace(tokens=9, is_final=is_final, recipient='"ada"') for is_final in (False, True))
    script = Script()
    names = {"ask_the_model": lambda: next(replies), "send_email": script.act}
    with a_person(script, "approve") as asked:
        exec(example("A loop of your own", "loops"), names)
    assert (asked, script.tool_calls, spent(names["box"])["tokens"]) == ([("send-email", "ada", 0)], 1, 18)
