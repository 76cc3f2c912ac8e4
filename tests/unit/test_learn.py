"""Learning from made-up histories, on real files. Every profile goes through the real loader."""

import os
import shutil
import socket
import tempfile
import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from agent_run._policy.learning.model import PastRun
from agent_run._policy.learning.profile import learn
from agent_run._policy.learning.settings import NOT_CARRIED
from agent_run._policy.options import parse_options
from agent_run._policy.profile import MAX_PROFILE_BYTES, parse_profile
from agent_run._sandbox.host.profiles import builtin_names, load_profile
from agent_run._sandbox.host.resolve import resolve_policy
from agent_run._sandbox.learning_host import LearningHost
from agent_run._state.history import stored_policy
from agent_run._text import storable

SAMPLES = Path(__file__).parents[1] / "compatibility/samples"


class Desk:
    def __init__(self, top):
        self.top, self.home, self.data = top, top / "home", top / "outside/data"
        self.workspace, self.state = self.home / "project", top / "kept/state"
        for folder in (self.workspace, self.data, self.state):
            folder.mkdir(parents=True)

    def make(self, *files):
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        return files

    def launch(self, profile=None, **options):
        loaded = profile and load_profile(str(profile), str(self.workspace))
        return resolve_policy(parse_options(options), loaded, ["job"], str(self.workspace))

    def run(self, *events, outcome="exited", policy=None, read=(), written=(), used=(), links=(), **options):
        policy = policy or self.launch(**{"trace": True} | options)
        if policy.trace:
            fields = {"read": [*map(str, read)], "written": [*map(str, written)], "grants": used}
            events = [{"type": "used", "complete": True, "links": [*map(str, links)], **fields}, *events]
        stored = stored_policy.decode(stored_policy.encode(policy, os.environ, is_resumable=True)).policy
        return PastRun(id="abc", policy=stored, outcome=outcome, events=[{"type": "launched"}, *events])

    def learn(self, *runs, cwd=None):
        host = LearningHost([run.policy for run in runs], [str(self.state)], [])
        self.learnt = learn(runs, host, str(cwd or self.workspace))
        self.text = self.learnt.profile
        assert all(line.isprintable() for line in self.text.split("\n"))
        (self.top / "job.toml").write_text(self.text)
        self.policy = self.launch(self.top / "job.toml")
        self.withheld = {line["grant"] for line in self.learnt.withheld}
        self.unused = {line["grant"]: line["why"] for line in self.learnt.unused}
        return {str(grant) for grant in self.policy.grants}


@pytest.fixture
def desk(monkeypatch):
    top = Path(os.path.realpath(tempfile.mkdtemp()))  # short enough for a socket
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.setenv("PATH", f"{top}/tools/bin:/usr/bin:/bin")
    yield Desk(top)
    shutil.rmtree(top)


def denied(code, grant, **fields):
    return {"type": "denied", "code": code, "grant": grant, "reason": "it was denied", **fields}


def denied_file(code, path, grant=None):
    """As in a trace, which suggests no name that cannot be pasted."""
    pastable = next(step for step in (Path(path), *Path(path).parents) if str(step).isprintable())
    return denied(code, grant or f"{code}:{pastable}", path=storable(str(path)))


def reads(*files):
    return [denied_file("read", file) for file in files]


def denied_host(grant, **fields):
    host, _, port = grant.removeprefix("network:").partition(":")
    return denied("host", grant, host=host, port=int(port) if port.isdigit() else 443, **fields)


def connected(host, port, grant):
    return {"type": "connected", "host": host, "port": port, "grant": grant}


def numbered(folder, count):
    return [folder / f"f{number}" for number in range(count)]


def test_a_few_files_stay_files_and_many_become_their_folder(desk):
    few, many = desk.make(*numbered(desk.data / "few", 3)), desk.make(*numbered(desk.data / "many", 8))
    assert desk.learn(desk.run(*reads(*few[:2], *many[:6]))) == {
        f"read:{few[0]}", f"read:{few[1]}", f"read:{desk.data}/many"
    }  # fmt: skip
    assert all(" # " in line for line in desk.text.splitlines() if line.startswith('    "'))


def test_files_spread_over_a_tree_become_its_top(desk):
    files = desk.make(
        *(file for name in "abc" for sub in "xyz" for file in numbered(desk.data / name / sub, 3))
    )
    assert desk.learn(desk.run(*reads(*files))) == {f"read:{desk.data}"}


@pytest.mark.parametrize(
    "folder, beside",
    [
        ("home", None),
        ("home/.config", None),
        ("home/Documents", None),
        ("kept", None),
        ("outside/data", ".env"),
        ("outside/data", "deep/.ssh/config"),
        ("outside/data", "id_ed25519"),
        ("outside/data", "production.env"),
        ("outside/data", "tls/privkey.pem"),
        ("home/.cargo", "credentials.toml"),
    ],
)
def test_nothing_folds_into_a_folder_that_gives_much_more_away(desk, folder, beside):
    files = desk.make(*numbered(desk.top / folder, 60))
    desk.make(*[desk.top / folder / beside] if beside else [])
    assert desk.learn(desk.run(*reads(*files))) == {f"read:{file}" for file in files}


@pytest.mark.parametrize("code, beside", [("read", "old/.ssh/config"), ("write", ".git/hooks/pre-commit")])
def test_having_had_a_folder_is_no_reason_to_fold_a_credential_or_a_hook_in(desk, code, beside):
    files, field = desk.make(*numbered(desk.data, 60)), "read" if code == "read" else "written"
    grants = [f"{code}:{desk.data}"]
    assert desk.learn(desk.run(grants=grants, **{field: files})) == set(grants)
    desk.make(desk.data / beside)
    assert desk.learn(desk.run(grants=grants, **{field: files})) == {f"{code}:{file}" for file in files}
    assert desk.learn(desk.run(grants=grants, **{field: [desk.data]})) == set(grants)
    assert f"Take care: it holds {desk.data}/" in desk.text


def test_five_files_do_not_open_a_folder_of_hundreds(desk):
    files = desk.make(*numbered(desk.data, 300))
    assert len(desk.learn(desk.run(*reads(*files[:5])))) == 5
    assert desk.learn(desk.run(*reads(*files[:50]))) == {f"read:{desk.data}"}


def test_write_implies_read_and_nested_grants_collapse(desk):
    inner, other = desk.make(desk.data / "out/a/b", desk.data / "other")
    events = [*reads(inner, inner, other, desk.workspace), denied_file("write", inner)]
    events += [denied_file("write", desk.data / "out/new/file")]
    assert desk.learn(desk.run(*events)) == {f"write:{desk.data}/out", f"read:{other}"}


def test_wide_grants_shrink_to_what_was_used_and_unused_ones_are_noted(desk):
    read, written, _ = desk.make(desk.data / "in/a", desk.data / "out/b", desk.top / "spare/c")
    grants = ["workspace_rw,subprocess,delegate,network", f"write:{desk.data}", f"read:{desk.top}/spare"]
    run = desk.run(grants=grants, read=[read], written=[written.parent], used=["subprocess", grants[1]])
    assert desk.learn(run) == {"subprocess", f"read:{read}", f"write:{written.parent}"}
    unused = dict.fromkeys(["workspace_rw", "delegate", "network", grants[2]], "unused")
    assert desk.unused == unused | {grants[1]: "replaced by the lines above"}


@pytest.mark.parametrize("gap", ["was not traced", "has an incomplete trace", "is still live"])
def test_what_cannot_be_judged_is_kept(desk, gap):
    grants = ["workspace_rw", "subprocess", f"read:{desk.data}"]
    run = desk.run(grants=grants, trace="traced" not in gap, outcome=None if "live" in gap else "exited")
    if "incomplete" in gap:
        run = replace(run, events=[{"type": "launched"}, *run.events])  # one attempt of two has a trace
    assert desk.learn(run) == set(grants)
    assert gap in desk.text and not desk.unused


@pytest.mark.parametrize(
    "code, name",
    [
        *(
            ("read", name)
            for name in (".ssh/id_rsa", ".ssh", ".aws/config", ".config/gh/hosts.yml", ".config")
        ),
        *(("read", name) for name in (".netrc", "project/.env", "other/.env", ".bash_history", "")),
        *(("write", name) for name in (".bashrc", ".gitconfig", ".local/bin/ls", ".local", ".ssh/id_rsa")),
        *(("write", name) for name in ("project/.git/hooks/pre-commit", "project/.vscode/tasks.json")),
        *(("write", name) for name in ("other/.git/config", "other/hooks/pre-push", "other", "../tools/bin")),
    ],
)
@pytest.mark.parametrize("was_held", [False, True])
def test_credentials_and_what_the_host_runs_are_only_commented_out(desk, code, name, was_held):
    home, path = desk.home, Path(os.path.normpath(desk.home / name))
    desk.make(home / ".ssh/id_rsa", home / ".config/gh/hosts.yml", home / ".local/bin/ls")
    desk.make(home / "other/.git/config", home / "other/hooks/pre-push", desk.top / "tools/bin/x")
    (home / "other/.git/config").write_text("[core]\nhooksPath = hooks\n")
    desk.make(*[] if path.exists() else [path])
    if was_held:
        grant = f"{code}:{path}"
        run = desk.run(grants=[grant], used=[grant], **{"read" if code == "read" else "written": [path]})
    else:
        run = desk.run(denied_file(code, path))
    if was_held and name == "other":  # a repository is a fair thing for a person to grant
        assert desk.learn(run) == {f"write:{path}"}
        return
    assert desk.learn(run) == set()
    (grant,) = desk.withheld
    assert grant.endswith(path.name) and f'    # "{grant}",  # WARNING: ' in desk.text


def test_a_new_file_that_the_host_would_run_does_not_open_its_folder(desk):
    desk.make(desk.workspace / ".git/hooks/sample")
    hook = denied_file("write", desk.workspace / ".git/hooks/pre-commit", "workspace_rw")
    assert (
        desk.learn(desk.run(hook, denied_file("write", desk.data / ".envrc", f"write:{desk.data}"))) == set()
    )
    assert desk.withheld == {"write:./.git/hooks/pre-commit", f"write:{desk.data}/.envrc"}


def test_habits_are_not_granted_and_what_the_sandbox_guards_is_commented_out(desk):
    habit, guarded = desk.make(desk.home / ".toolrc", desk.workspace / "scripts/filter")
    events = [event | {"routine": True} for event in reads(habit, desk.home, desk.data)]
    events += [denied_file("write", desk.workspace / "__pycache__", "workspace_rw") | {"routine": True}]
    events += [denied("write", None, path=str(guarded), guard="protected")]
    assert desk.learn(desk.run(*events)) == set()
    assert desk.withheld == {f"read:{habit}", "write:./scripts/filter"} and not desk.learnt.notes


def test_a_write_that_was_thrown_away_is_granted(desk):
    grants = [f"write:{desk.data}", f"write:{desk.home}/worktree"]
    lost = [f"{desk.data}/a", f"{desk.home}/worktree/b", f"{desk.home}/.login"]
    assert desk.learn(desk.run({"type": "discarded", "paths": lost, "grants": grants})) == {grants[0]}
    assert desk.withheld == {grants[1]} and 'home = "project"' in desk.text


def test_a_workspace_that_is_the_home_makes_nothing_in_it_safer(desk):
    program, _ = desk.make(desk.home / "bin/ls", desk.home / ".config/gh/hosts.yml")
    events = [denied_file("write", program), *reads(desk.home / ".config")]
    assert desk.learn(desk.run(*events, workspace=str(desk.home))) == set()
    assert desk.withheld == {"write:./bin/ls", "read:./.config"}


def test_a_workspace_that_is_the_home_does_not_stand_for_its_dot_files(desk):
    dotted, plain = desk.make(desk.home / ".tool/settings", desk.home / "notes")
    assert desk.learn(desk.run(*reads(dotted, plain), workspace=str(desk.home))) == {f"read:{dotted}"}


def test_a_link_hides_no_credential_store(desk):
    key, moved = desk.make(desk.home / ".ssh/key", desk.data / "cloud/config")
    (desk.top / "innocent").symlink_to(key)
    (desk.home / ".aws").symlink_to(moved.parent)
    assert desk.learn(desk.run(*reads(desk.top / "innocent", moved, desk.data))) == set()
    assert desk.withheld == {f"read:{path}" for path in (desk.top / "innocent", moved, desk.data)}
    assert f"It leads to {key}" in desk.text


@pytest.mark.parametrize("target", ["home/project/.env", "outside/data/.git/hooks", "outside/data/gone"])
def test_a_link_that_was_followed_opens_nothing_that_its_tree_guards(desk, target):
    desk.make(desk.workspace / ".env", desk.data / ".git/hooks/sample", desk.data / "plain")
    links = {desk.top / "guarded": desk.top / target, desk.top / "plain": desk.data / "plain"}
    for link, leads_to in links.items():
        link.symlink_to(leads_to)
    run = desk.run(grants=[f"write:{desk.data}"], written=[desk.data], links=links)
    assert desk.learn(run) == {f"write:{desk.data}", f"write:{desk.data}/plain"}


def test_a_link_of_the_hosts_is_kept_and_one_that_a_run_could_have_made_is_not(desk):
    files, (other,) = desk.make(*numbered(desk.data / "v2", 6)), desk.make(desk.top / "other")
    (desk.data / "current").symlink_to("v2")
    (desk.workspace / "planted").symlink_to(other)
    asked = [*(desk.data / "current" / file.name for file in files), desk.workspace / "planted"]
    desk.learn(desk.run(*reads(*asked)))
    assert set(tomllib.loads(desk.text)["grants"]) == {f"read:{desk.data}/current", f"read:{other}"}
    grant = f"read:{desk.data}/current"
    desk.learn(desk.run(grants=[grant], read=files[:1]))
    assert tomllib.loads(desk.text)["grants"] == [f"{grant}/f0"]


def test_what_a_launch_would_refuse_is_never_a_line(desk):
    (secret,) = desk.make(desk.data / "private.txt")
    events = reads(desk.state, "/proc/1/environ", desk.data / "gone", secret)
    events += [denied_file("write", desk.home), denied_file("write", os.__file__), denied("nesting", None)]
    assert desk.learn(desk.run(*events, hide=[str(secret)])) == set()
    assert not desk.withheld and len(desk.learnt.notes) == len(events)


def test_a_name_that_cannot_be_pasted_opens_its_folder_only_if_it_must(desk):
    (file,) = desk.make(desk.data / "two\nlines")
    assert desk.learn(desk.run(denied_file("write", file))) == {f"write:{file}"}
    assert desk.learn(desk.run(denied_file("write", file), policy=desk.policy)) == {f"write:{desk.data}"}
    assert desk.learn(desk.run(denied_file("write", desk.data / "new\udcff"))) == {f"write:{desk.data}"}
    (file,) = desk.make(desk.data / "old\udcff")
    assert desk.learn(desk.run(*reads(file))) == set() and desk.withheld == {f"read:{desk.data}"}
    given = [f"read:{desk.data}"]
    assert desk.learn(desk.run(grants=given, read=[storable(str(file))])) == set(given)


def test_a_new_file_in_a_shared_folder_does_not_open_it(desk):
    assert desk.learn(desk.run(denied_file("write", desk.home / "out/report.txt"))) == set()
    assert desk.withheld == {f"write:{desk.home}/out"} and "Create it" in desk.text


def test_a_socket_is_kept_only_if_a_person_gave_it_and_it_starts_nothing(desk):
    grants = [f"socket:{desk.data}/{name}.sock" for name in ("docker", "app", "asked")]
    for grant in grants:
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(grant.partition(":")[2])
    run = desk.run(denied_file("write", desk.data / "asked.sock"), grants=grants[:2], used=grants[:2])
    assert desk.learn(run) == {grants[1]}
    assert desk.withheld == {grants[0], grants[2]}


def test_hosts_are_exact(desk):
    held = ["network:*.example.com", "network:@public", "network:example.org:443", "network:example.net"]
    events = [connected(f"h{n}.example.com", 443, held[0]) for n in range(9)]
    events += [connected("a.example", 8443, held[1]), connected("example.org", 443, held[2])]
    events += [denied_host("network:localhost:3141"), denied_host("network:telemetry.example")]
    assert desk.learn(
        desk.run(*events, grants=held, expected_denials=["telemetry.example"], trace=False)
    ) == {
        *(f"network:h{n}.example.com" for n in range(9)),
        *("network:a.example:8443", "network:example.org:443", "network:localhost:3141"),
    }
    assert desk.unused["network:example.net"] == "unused"


@pytest.mark.parametrize(
    "host", ["169.254.169.254", "metadata.google.internal", "10.0.0.5:8080", "localhost:2375", "[fd00::1]"]
)
def test_risky_addresses_are_only_commented_out(desk, host):
    assert desk.learn(desk.run(denied_host(f"network:{host}"), denied("network", "network"))) == set()
    assert desk.withheld == {f"network:{host}", "network"}


def test_a_refusal_stands_from_round_to_round_until_a_person_allows_the_host(desk):
    grant = "network:example.com:8443"
    events = [
        denied_host(grant),
        denied("refused", "network:example.com"),
        denied_host(grant) | {"grant": None},
    ]
    assert desk.learn(desk.run(*events)) == set()
    assert desk.withheld == {grant, "network:example.com"} and not desk.learnt.notes
    assert desk.learn(desk.run(denied_host(grant), policy=desk.policy)) == set()
    events += [{"type": "granted", "grants": [grant]}, connected("example.com", 8443, grant)]
    assert desk.learn(desk.run(*events)) == {grant}


def test_a_job_that_failed_for_want_of_a_network_gets_the_proxy_until_its_hosts_are_known(desk):
    starter = {"network:no-host.invalid"}
    assert desk.learn(desk.run(denied("network", "network"), outcome="crashed")) == starter
    assert desk.learn(desk.run(grants=[*starter], outcome="crashed")) == starter
    assert desk.learn(desk.run(grants=[*starter])) == set()
    run = desk.run(denied_host("network:example.com"), grants=[*starter], outcome="crashed")
    assert desk.learn(run) == {"network:example.com"}


def test_a_name_that_led_to_a_private_address_stays_and_the_address_is_commented_out(desk):
    event = denied("host", "network:10.0.0.5", host="index.example", port=443)
    assert desk.learn(desk.run(event, grants=["network:index.example"])) == {"network:index.example"}
    assert desk.withheld == {"network:10.0.0.5"}


def test_a_private_address_that_a_granted_name_may_lead_to_is_kept(desk):
    grants = ["network:index.example", "network:10.0.0.5"]
    assert desk.learn(desk.run(connected("index.example", 443, grants[0]), grants=grants)) == set(grants)


def test_a_secret_is_kept_if_it_was_used_or_the_job_stopped_early(desk):
    grants = ["secret:OPENAI_API_KEY", "secret:GITHUB_TOKEN"]
    call = connected("api.openai.com", 443, grants[0])
    assert desk.learn(desk.run(call, grants=grants)) == {grants[0]}
    assert desk.learn(desk.run(call, grants=grants, outcome="crashed")) == set(grants)


@pytest.mark.parametrize("profile", [SAMPLES / "759fade/profile/every-key.toml", *builtin_names()])
def test_every_other_option_carries_over(desk, profile, monkeypatch):
    for name in ("PASSED", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, "a-private-value")
    before = desk.launch(profile, grace=0.125, hide=["a\tb"])
    desk.learn(desk.run(policy=before, outcome=None))
    assert "a-private-value" not in desk.text and "SET=1" not in desk.text
    assert set(desk.policy.grants) == set(before.grants)
    assert dict(desk.policy.env) == {
        name: dict(before.public_env).get(name)
        for name, value in before.env
        if value is not None or name in os.environ
    }
    apart = (*NOT_CARRIED, "env", "public_env", "profile_files", "routes")
    assert replace(desk.policy, **{name: getattr(before, name) for name in apart}) == before
    assert set(desk.policy.routes) == set(before.routes)


def test_runs_merge_and_the_profile_says_where_they_differ(desk):
    (file,) = desk.make(desk.top / "file")
    first = desk.run(*reads(file), hide=["a"], timeout="1h", strict=True, budget=["turns=9"])
    second = desk.run(used=["subprocess"], hide=["b"], timeout=5, memory="1G", workspace=str(desk.data))
    assert desk.learn(first, second) == {"subprocess", f"read:{file}"}
    policy = desk.policy
    assert (policy.hide, policy.timeout, policy.limits.memory, policy.strict) == (
        ("a", "b"),
        3600,
        1 << 30,
        True,
    )
    assert [budget.limit for budget in policy.budgets] == [9]
    assert "different workspaces" in desk.text and "differ in timeout" in desk.text


def test_the_workspace_is_named_only_for_someone_who_is_elsewhere(desk):
    desk.learn(desk.run())
    assert "workspace" not in tomllib.loads(desk.text)
    desk.learn(desk.run(), cwd=desk.top)
    assert tomllib.loads(desk.text)["workspace"] == str(desk.workspace)


def test_a_flood_gives_a_profile_that_loads_and_says_what_is_missing(desk):
    files = desk.make(*(desk.home / f"{number}{'x' * 100}" for number in range(1500)))
    keys = desk.make(*numbered(desk.home / ".ssh", 200))
    gone = numbered(desk.data / ("\u202e" * 80), 200)
    assert len(desk.learn(desk.run(*reads(*files, *keys, *gone)))) > 100
    assert len(desk.text.encode()) < MAX_PROFILE_BYTES and desk.withheld
    assert desk.text.count("There was no room") == 3


PIECES = ['"', "'''", "\\", "\n", "\r", "#", ",", " ", "~", "$HOME", "*", "[a]", "\x1b[2J", "\x7f", "\u202e"]
PIECES += [
    "\u2028",
    "\udcff",
    "é",
    "\U000e0001",
    '", "network',
    "\ngrants = ['network']\n",
    ",network",
    "\\u0022",
]
names = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(plain=names, secret=names, unused=names, text=names)
def test_an_agents_text_stays_text(desk, plain, secret, unused, text):
    folder = Path(tempfile.mkdtemp(dir=desk.data))
    files = desk.make(folder / "a" / plain, folder / ".ssh" / secret, folder / "b" / unused)
    text = storable(text)
    events = [*reads(*files[:2], folder / text), denied("subprocess", "subprocess", program=text)]
    events += [
        denied("nesting", None) | {"reason": text},
        denied("host", f"network:{text}x/", host="x", port=1),
    ]
    granted = desk.learn(desk.run(*events, grants=[f"read:{files[2]}"], health_cmd=f"x{text}"))
    assert granted == {"subprocess"} | ({f"read:{files[0]}"} if storable(plain) == plain else set())
    assert desk.policy.health_cmd == f"x{text}"

    before, lines, added = parse_profile(desk.text.encode()).settings, desk.text.split("\n"), set()
    for number, line in enumerate(lines):
        if line.lstrip().startswith("# ") and not line.startswith("# workspace = "):
            edited = "\n".join([*lines[:number], line.replace("# ", "", 1), *lines[number + 1 :]])
            try:
                tomllib.loads(edited)
            except tomllib.TOMLDecodeError:
                continue
            after = parse_profile(edited.encode()).settings
            (new,) = set(after["grants"]) - set(before["grants"])
            assert after | {"grants": before["grants"]} == before
            added.add(str(new))
    assert added == desk.withheld | desk.unused.keys()
    assert added >= {f"read:{file}" for file in files[1:] if storable(str(file)) == str(file)}
