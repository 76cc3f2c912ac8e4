"""Profiles that set a tool up: its entrypoint, its credentials and its first files."""

import json
import tomllib

import pytest

from support.account import CODING, SECRET, refusal, succeeded, wait_until

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
TOOL = f"""
extends = "coding"
entrypoint = ["python", "-c", "{SHOW}", "${{HOME}}"]
[secrets.FIRST_KEY]
upstream = "http://127.0.0.1:9"
[secrets.FIRST_TOKEN]
upstream = "http://127.0.0.1:9"
[secrets.OTHER_KEY]
upstream = "http://127.0.0.1:9"
[[credentials]]
secret = "FIRST_KEY"
env = ["RENAMED=${{FIRST_KEY}}", "FIRST_KEY="]
arguments = ["--url=${{FIRST_BASE_URL}}"]
[[credentials]]
secret = "FIRST_TOKEN"
[[credentials]]
secret = "OTHER_KEY"
[[credentials]]
grants = ["network:login.example.com"]
arguments = ["--login"]
"""


@pytest.fixture
def tool(me):
    return ("--profile", me.write(me.outside / "tool.toml", TOOL))


def seen(account, *words, **env):
    return json.loads(succeeded(account.run(*words, env=env)))


def test_the_words_after_the_entrypoint_are_appended_and_may_be_none(me, tool):
    assert seen(me, *tool)[0] == seen(me, *tool, "--")[0] == ["${HOME}", "--login"]
    assert seen(me, *tool, "--", "-p", "", "${HOME}")[0] == ["${HOME}", "--login", "-p", "", "${HOME}"]
    assert succeeded(me.run(*tool, "--entrypoint", "", "echo", "plain")) == "plain\n"
    assert succeeded(me.run(*tool, "--entrypoint", "printf '<%s>' 'a b'", "c")) == "<a b><c>"
    assert succeeded(me.run("--entrypoint", "echo alone")) == "alone\n"
    assert "no command to run" in refusal(me.run(*tool, "--entrypoint", ""))
    assert "Mend its quotes" in refusal(me.run("--entrypoint", "echo 'open"))


def test_an_entrypoint_may_start_with_a_tilde(me, backend):
    me.write(me.home / "tools/tool", '#!/bin/sh\necho "$@"\n', 0o755)
    options = (*backend, "--grant", "read:~/tools", "--home", "kept")
    assert succeeded(me.run(*options, "--entrypoint", "~/tools/tool ~", "b")) == "~ b\n"


def test_the_api_takes_an_entrypoint_and_a_sandbox_ignores_it(me, tool):
    me.check(f"""
        profile = {str(tool[1])!r}
        assert json.loads(agent_run.run([], profile=profile).stdout)[0][-1] == "--login"
        assert agent_run.run(["b"], entrypoint=["echo", "a"]).stdout.split() in (["a", "b"], [b"a", b"b"])
        with pytest.raises(agent_run.PolicyError, match="no command"):
            agent_run.run([], profile="coding")
        with agent_run.Sandbox(profile=profile) as box:
            assert box.exec(["sh", "-c", "exit 7"]).exit_code == 7
    """)


@pytest.mark.parametrize(
    ("names", "granted"),
    [
        ((), ["network:login.example.com"]),
        (("FIRST_TOKEN",), ["secret:FIRST_TOKEN"]),
        (("FIRST_TOKEN", "FIRST_KEY", "OTHER_KEY"), ["secret:FIRST_KEY", "secret:OTHER_KEY"]),
    ],
)
def test_whichever_credential_is_set_applies(me, tool, names, granted):
    _, environment = seen(me, *tool, **{"OTHER_KEY": " "} | dict.fromkeys(names, SECRET))
    assert me.ps("-a")[0]["grants"][2:] == granted
    assert SECRET not in json.dumps(environment)


def test_each_attempt_fills_in_its_own_stand_in_and_port(me, tool, backend):
    words, environment = seen(me, *tool, *backend, FIRST_KEY=SECRET)
    assert words[1:] == [f"--url={environment['FIRST_BASE_URL']}"]
    assert environment["RENAMED"].startswith("agent-run-placeholder-") and "FIRST_KEY" not in environment


def test_a_sub_agent_takes_an_entrypoint(me):
    done = me.run_shell("agent-run --entrypoint 'echo inner'", "--grant", "delegate")
    assert succeeded(done) == "inner\n"


@pytest.mark.parametrize("home", ["throwaway", "kept"])
def test_home_files_are_written_once_and_a_path_stays_text(me, backend, home):
    text = """[home_files]\n"~/.tool/config.toml" = '''at = ${PWD:quoted}\nas_is = "$${HOME}"\n'''"""
    options = (*backend, "--profile", me.write(me.outside / "files.toml", text), "--home", home)
    odd = me.workspace / 'a "b"\\\n${HOME}é'
    odd.mkdir()
    script = "cat ~/.tool/config.toml; echo 'changed = true' > ~/.tool/config.toml"
    first, second = (tomllib.loads(succeeded(me.run_shell(script, *options, cwd=odd))) for _ in range(2))
    assert first == {"at": str(odd), "as_is": "${HOME}"}
    assert second == (first if home == "throwaway" else {"changed": True})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[home_files]\n"../out" = ""', "not a path inside the home"),
        ('[home_files]\n"/etc/out" = ""', "not a path inside the home"),
        ('[home_files]\n"key" = "${OPENAI_API_KEY}"', "only HOME and PWD"),
        ('[home_files]\n".gitconfig" = ""', ".config/git/config"),
        ('[home_files]\na = ""\n"a/b" = ""', "cannot hold a/b"),
        ('[home_files]\nconfig.json = ""', "must give text"),
        ('[credentials]\nsecret = "A"', "[[credentials]]"),
        ('[[credentials]]\nsecrets = "A"', "Did you mean secret?"),
        ('[[credentials]]\nenv = ["A"]', "has no value"),
        ("entrypoint = [1]", "not a list of words"),
        ('expected_denials = ["https://example.com/"]', "is not a host"),
    ],
)
def test_a_mistake_is_named(me, text, complaint):
    assert complaint in refusal(me.run("--profile", me.write(me.outside / "bad.toml", text), "true"))


def test_a_run_of_a_built_in_profile_resumes_without_that_profiles_constants(me):
    script = "echo $DISABLE_TELEMETRY >> seen; [ $AGENT_RUN_ATTEMPT = 2 ] || exec sleep 60"
    run = me.detach("--profile", "claude-code", "sh", "-c", script)
    wait_until((me.workspace / "seen").exists)
    succeeded(me.ctl("off"))
    assert me.ctl_json("on", "--resume")["resumed"] == [run]
    succeeded(me.ctl("wait", run))
    assert (me.workspace / "seen").read_text().split()[-1] == "1"


def test_a_bare_agent_is_pointed_to_its_profile(me):
    for name in ("claude", "other"):
        me.write(name, "#!/bin/sh\n", 0o755)
    assert "agent-run --profile guarded-claude" in me.run("./claude").stderr
    assert me.run("./other").stderr == me.run(*CODING, "--grant", "network", "./claude").stderr == ""
