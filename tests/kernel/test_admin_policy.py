"""/etc/agent-run/policy.toml, in a machine of the test's own."""

import pytest

from support.account import SECRET, refusal, succeeded

POLICY = """# The ceiling.
deny_grants = [
    "network",
    "network:*.example.com",
]
hide = ["*.pem"]
max_timeout = "1h"
"""


def test_a_launch_beyond_it_is_refused_with_the_line_to_change(private_machine):
    user = private_machine.account(54321)
    user.write("key.pem", SECRET)
    assert succeeded(user.run("--grant", "network", "--timeout", "2h", "cat", "key.pem")) == SECRET
    private_machine.write_policy(POLICY)
    assert "/etc/agent-run/policy.toml, line 3" in refusal(user.run("--grant", "network", "true"))
    assert "line 7" in refusal(user.run("--timeout", "2h", "true"))
    assert user.events("--type", "launch-refused")[0]["reason"].startswith("the grant network is denied")
    for grants in ((), ("--grant", "read:key.pem")):
        assert SECRET not in user.run(*grants, "cat", "key.pem").stdout
    succeeded(user.run("--grant", "network:example.org", "--timeout", "1h", "true"))
    user.check("""
        with pytest.raises(agent_run.PolicyError, match="line 3"):
            agent_run.Sandbox(grants=["network"]).exec("true")
    """)


@pytest.mark.thorough
def test_it_binds_what_is_left_out_widened_or_resumed(private_machine):
    user = private_machine.account(54321)
    succeeded(user.run("--name", "earlier", "--grant", "network", "true"))
    private_machine.write_policy(POLICY)
    assert "line 3" in refusal(user.ctl("resume", "earlier"))
    run = user.detach("--grant", "network:@ask", "sleep", "100")
    assert "line 4" in refusal(user.ctl("allow", run, "network:api.example.com"))
    succeeded(user.ctl("allow", run, "network:example.org"))
    private_machine.write_policy("max_timeout = 1")
    assert user.run("sleep", "100").returncode == 124
    private_machine.write_policy("strict = true")
    assert "policy.toml, line 1: strict" in refusal(user.run("--isolation", "landlock", "true"))
    private_machine.write_policy('max_memory = "1G"')
    done = user.run("true")
    assert done.returncode == 0 or "policy.toml, line 1: max_memory" in refusal(done)


def test_a_secret_is_no_way_to_a_denied_host(private_machine):
    user, keys = private_machine.account(54321), {"OPENAI_API_KEY": SECRET, "GITHUB_TOKEN": SECRET}
    for name, denied, other in (
        ("OPENAI_API_KEY", "*.openai.com", "api.openai.com:22"),
        ("GITHUB_TOKEN", "github.com", "@public"),
    ):
        private_machine.write_policy(f'deny_grants = ["network:{denied}"]')
        assert f"secret:{name} reaches" in refusal(user.run("--grant", f"secret:{name}", "true", env=keys))
        private_machine.write_policy(f'deny_grants = ["network", "network:{other}"]')
        succeeded(user.run("--grant", f"secret:{name}", "true", env=keys))


@pytest.mark.thorough
def test_a_file_that_cannot_be_read_refuses_launches_and_no_stop(private_machine):
    user = private_machine.account(54321)
    wrappers = [user.start_sleeper("--name", name) for name in "abc"]
    path = private_machine.write_policy("max_timeout = 1h")
    assert "policy.toml" in refusal(user.run("true")) and user.ctl("status", "--check").returncode == 1
    succeeded(user.ctl("stop", "a"))
    private_machine.write_policy("").chmod(0o600)
    assert "Permission denied" in refusal(user.run("true"))
    succeeded(user.ctl("kill", "b"))
    path.unlink()
    path.symlink_to("nowhere")
    assert "No such file" in refusal(user.run("true"))
    succeeded(private_machine.root.ctl("off", "--all-accounts"))
    assert [wrapper.wait() for wrapper in wrappers] == [123] * 3
