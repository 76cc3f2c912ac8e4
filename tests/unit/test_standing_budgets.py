"""The window's arithmetic, and the file that killed and frozen processes write to."""

import contextlib
import os
import random

import pytest

from agent_run._policy import budgets, standing, unmetered
from agent_run._policy.budgets import Tally
from agent_run._policy.options import build_policy, parse_options
from agent_run._policy.standing import Account
from agent_run._state import slots, standing_file
from agent_run._state.live import spending
from agent_run._state.standing_file import COPY_BYTES, Locked, Sheet
from agent_run._state.switch import GLOBAL, Scope
from agent_run.errors import PolicyError

NOW = 1_800_000_000.0


@pytest.mark.parametrize("seed", range(5))
def test_nothing_frees_early_or_more_than_a_step_late(seed):
    rng, account, now, exact = random.Random(seed), Account("tokens", 2000, 600), NOW, []
    for _ in range(400):
        now += rng.choice((0, 1, 3, 30))
        exact.append((now, rng.randrange(1, 100)))
        account.charge(exact[-1][1], now)
        least, most = (sum(n for time, n in exact if time > now - window) for window in (600, 610))
        assert least <= account.spent(now) <= most and len(account.charges) <= standing.STEPS + 2
        if account.is_used_up(now):
            assert account.is_used_up(account.frees_at(now) - 1)
            assert not account.is_used_up(account.frees_at(now) + 0.01)


def test_a_correction_takes_back_only_a_charge_that_still_counts():
    account = Account("tokens", 100, 600, since=NOW)
    for amount, later in ((5, 0), (50, 100), (10, 200)):
        account.charge(amount, NOW + later)
    account.refund(30, NOW + 100, NOW + 300)
    assert account.charges == [(NOW, 5), (NOW + 100, 20), (NOW + 200, 10)]
    account.refund(9, NOW - 1, NOW + 300)  # from before it was set
    account.refund(9, NOW + 100, NOW + 701)  # from a step that has left the window
    assert account.charges == [(NOW, 5), (NOW + 100, 20), (NOW + 200, 10)]


def test_a_clock_that_was_set_back_neither_frees_nor_holds_for_ever():
    account = Account("usd", 1, 600)
    account.charge(0.5, NOW + 1e6)
    account.charge(0.25, NOW)
    assert (account.spent(NOW), account.spent(NOW + 601)) == (0.75, 0)


def test_spent_exactly_it_spares_its_last_spender_and_calls_under_way_until_it_refuses_something():
    def ended(now):
        return [account.ends(run, now, is_calling=run == "calling") for run in ("last", "calling", "idle")]

    account = Account("usd", 0.3, 60, last_spender="last")
    for _ in range(3):
        assert ended(NOW) == [False, False, False]
        account.charge(0.1, NOW)
    assert ended(NOW) == [False, False, True]
    account.last_spender = None
    assert ended(NOW) == [True, True, True] and ended(NOW + 61) == [False, False, False]


def test_a_report_counts_only_beyond_what_was_metered_and_never_pays_ahead():
    tally, charged = Tally(), []
    for book, amount in (
        ("metered", 40),
        ("reported", 40),
        ("reported", 900),
        ("metered", 7),
        ("reported", 9),
    ):
        before = dict(tally.metered), dict(tally.reported)
        budgets.add(getattr(tally, book), {"tokens": amount})
        charged.append(standing.newly_spent(tally, *before).get("tokens", standing.Gain()).total)
    assert charged == [40, 0, 900, 7, 2]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("usd=50", "like usd=50/1d"),
        ("usd", "like usd=50/1d"),
        ("50/day", "like usd=50/1d"),
        ("usd=/1d", "leave out the dollar sign"),  # what a shell leaves of $5, $100 and $1,000
        ("usd=00/1d", "leave out the dollar sign"),
        ("usd=,000/1d", "leave out the dollar sign"),
        ("usd=1,50/1d", "will not do"),
        ("usd=0,500/1d", "usd=50/1d"),
        ("usd=1,0000/1d", "will not do"),
        ("usd=5/1M", "30d for a month"),
        ("usd=5/month", "30d for a month"),
        ("dollars=5/1d", "Did you mean"),
        ("usd=-1/1d", "will not do"),
        ("usd=nan/1d", "will not do"),
        ("tokens=1.5/1d", "will not do"),
        ("usd=5/", "window"),
        ("usd=5/0", "between a second"),
        ("usd=5/10ms", "like 10m, 1h"),
        ("usd=5/1d/2", "not a duration"),
    ],
)
def test_bad_input_names_the_fix(text, fix):
    with pytest.raises(PolicyError, match=fix):
        standing.parse_standing(text)


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("usd=$1,000.50/day", "usd=1000.5/1d"),
        ("tokens=2,000,000/1m", "tokens=2000000/1m"),
        ("usd=0.05/hour", "usd=0.05/1h"),
    ],
)
def test_input_as_people_type_it(text, spelt):
    assert budgets.spell(standing.parse_standing(text)) == spelt


def test_a_window_in_a_runs_own_budget_points_to_standing_ones():
    with pytest.raises(PolicyError, match="agent-ctl budget set usd=50/1d"):
        budgets.parse_budget("usd=50/1d", "--budget")


def test_a_tools_budget_can_be_named_with_its_window():
    names = [standing.parse_name(text) for text in ("tool:mail/1h", "tool:git/push", "tool:git/push/day")]
    assert names == [("tool:mail", 3600), ("tool:git/push", None), ("tool:git/push", 86400)]


def test_the_calls_of_a_resumed_run_count_however_much_it_once_reported(tmp_path):
    spending.create(path := str(tmp_path / "tally"), dict.fromkeys(budgets.BILLED, budgets.MAX_AMOUNT))
    tally, call = spending.read(path), {"tokens": 42, "usd": 0.001}
    before = dict(tally.metered), dict(tally.reported)
    spending.charge([tally], call)
    gains = standing.newly_spent(tally, *before)
    assert {key: gain.total for key, gain in gains.items()} == pytest.approx(call, rel=1e-4)
    assert tally.spent()["usd"] == budgets.MAX_AMOUNT


def test_the_fullest_scope_fits_its_file():
    charges = [(NOW + 0.123, 999999999999999.9)] * (standing.STEPS + 2)
    account = Account(
        "tool:" + '"' * 128, 999999999999999.0, 315360000.001, NOW + 0.123456, charges, "0" * 12, charges
    )
    sheet = Sheet(scope=Scope("tenant", "\U0001f600" * 128), accounts=[account] * standing.MAX_IN_SCOPE)
    assert len(slots.encode(sheet, COPY_BYTES)) == COPY_BYTES


def charge(sheet):
    sheet.accounts[0].charge(1, NOW)


def change(path, edit):
    with contextlib.closing(Locked(str(path))) as file:
        file.change(edit)


def spent(path):
    return standing_file.read(str(path)).accounts[0].spent(NOW)


@pytest.fixture
def path(tmp_path):
    standing_file.create(str(path := tmp_path / "global"), GLOBAL)
    change(path, lambda sheet: sheet.accounts.append(Account("requests", 9, 60)))
    return path


def test_the_first_format_still_opens(tmp_path):
    body = b'{"version":1,"scope":{"kind":"tenant","value":"acme","origin":null},"accounts":[{"key":"usd",'
    body += b'"limit":50.0,"window":86400.0,"since":1.0,"charges":[[1800000000.0,7.5]],"last_spender":null}]}'
    (path := tmp_path / "file").write_bytes(b"%08x %s\n" % (slots.binascii.crc32(body), body))
    assert spent(path) == 7.5
    later = body.replace(b'"version":1', b'"version":2')
    path.write_bytes(b"%08x %s\n" % (slots.binascii.crc32(later), later))
    with pytest.raises(slots.Damaged):
        spent(path)


def test_writers_that_die_halfway_one_after_another_lose_nothing_earlier(path, monkeypatch):
    write, rng, finished = os.pwrite, random.Random(0), 0

    def dying(descriptor, data, offset):
        if rng.random() < 0.5:
            write(descriptor, data[:20], offset)
            raise KeyboardInterrupt
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", dying)
    for tried in range(1, 60):
        with contextlib.suppress(KeyboardInterrupt):
            change(path, charge)
            finished += 1
        assert finished <= spent(path) <= tried
    assert 0 < finished < 59


def test_a_frozen_holder_delays_one_writer_and_undoes_nothing_when_it_thaws(path, monkeypatch):
    monkeypatch.setattr(standing_file, "_LOCK_SECONDS", 0.01)
    with contextlib.closing(Locked(str(path))) as frozen:
        change(path, charge)
        with slots.opened(str(path), os.O_RDONLY) as descriptor:
            assert not slots.is_locked(descriptor, 0)
        change(path, charge)
        frozen.change(charge)
    assert spent(path) == 3 and os.listdir(path.parent) == ["global"]


@pytest.mark.parametrize(
    ("grants", "budget", "environment", "said"),
    [
        ("network", "tokens=1k", {}, "nothing meters the budget tokens=1000"),
        ("network", "turns=5", {"OPENAI_API_KEY": "x"}, None),
        ("network,secret:OPENAI_API_KEY", "usd=1", {"NPM_TOKEN": "x", "GITHUB_TOKEN": "x"}, None),
        ("network,secret:OPENAI_API_KEY", "usd=1", {"GEMINI_API_KEY": "x"}, "--grant secret:GEMINI_API_KEY"),
        ("network:example.com", "requests=1", {"EXAMPLE_API_KEY": "x"}, "[secrets.EXAMPLE_API_KEY]"),
        ("network,secret:GITHUB_TOKEN", "requests=1", {}, None),
        ("network,secret:GITHUB_TOKEN", "usd=1", {}, "nothing meters the budget usd=1"),
    ],
)
def test_which_budgets_nothing_meters(grants, budget, environment, said):
    policy = build_policy(parse_options({"grants": [grants], "budget": [budget]}), ("true",), cwd="/")
    warning = unmetered.warning(policy, (), (), environment, is_sandbox=False)
    assert said in warning if said else warning is None


def test_tokens_are_shown_by_kind():
    spent = {"usd": 0.0315, "tokens": 51_700, "input": 500, "cached": 51_000, "output": 100}
    figures = "51,700 tokens (input 500, cached 51,000, output 100, other 100)"
    assert budgets.beside_limit("usd=5", spent) == f"usd=5, used $0.0315 for {figures}"
