"""Tokens whose files are gone."""

import shutil

from support.account import refusal, succeeded


def test_a_token_is_listed_and_revoked_by_id_with_all_that_came_from_it(me):
    parent, spared = (succeeded(me.ctl("token", "mint", "--grant", "subprocess")) for _ in range(2))
    child = succeeded(me.ctl("token", "attenuate", "-", "--no-grants", input=parent))
    wrapper, run = me.start_sleeper(env={"AGENT_RUN_TOKEN": child})
    first, second, third = me.ctl_json("token", "list")
    assert (first["grants"], first["live_runs"], second["live_runs"]) == (["subprocess"], 1, 0)
    assert (third["id"], third["ancestors"]) == (run["token"], [first["id"]])
    stored = b"".join(path.read_bytes() for path in me.state.rglob("*") if path.is_file())
    assert not any(token.strip()[-30:].encode() in stored for token in (parent, spared, child))
    assert (
        run["id"] in succeeded(me.ctl("token", "revoke", first["id"][:10].upper())) and wrapper.wait() == 123
    )
    assert [one["status"] for one in me.ctl_json("token", "list")] == ["revoked", "valid", "revoked"]
    statuses = [me.run("true", env={"AGENT_RUN_TOKEN": one}).returncode for one in (parent, spared, child)]
    assert statuses == [123, 0, 123]
    assert "no token's id" in refusal(me.ctl("token", "revoke", "abcdef0"))
    assert "is known here" in refusal(me.ctl("token", "revoke", "0" * 24), 1)
    succeeded(me.ctl("token", "revoke", "0" * 6))  # it is on the list now


def test_a_token_of_an_older_release_is_known_once_it_has_been_used(me):
    token = {"AGENT_RUN_TOKEN": succeeded(me.ctl("token", "mint"))}
    shutil.rmtree(me.state_file("minted"))
    assert me.ctl_json("token", "list") == []
    succeeded(me.run("true", env=token))
    (found,) = me.ctl_json("token", "list")
    assert found["id"] in succeeded(me.ctl("token", "list"))
    succeeded(me.ctl("token", "revoke", found["id"]))
    assert me.run("true", env=token).returncode == 123
