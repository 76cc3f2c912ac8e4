"""Sub-agents, the proxy and errands, with each kind of cgroup. For the guest only."""

import os

import pytest

from support.account import CODING, processes_with, succeeded, wait_until
from support.agents import agent
from support.servers import Models

pytestmark = pytest.mark.skipif(not os.environ.get("AGENT_RUN_TEST_HOST"), reason="needs the guest")


def test_a_sub_agent_and_the_proxy_work_and_end_with_the_run(me, serve):
    port = serve(Models, "127.0.0.2").port
    code = f"""
        import urllib.request
        guest.claim("lock", release=["touch", "released"])
        assert b"usage" in urllib.request.urlopen("http://127.0.0.2:{port}/v1/chat/completions").read()
        child = guest.delegate(["sh", "-c", "echo up; sleep 300; :", "{me.marker}"], grants=["subprocess"])
        child.wait()
    """
    wrapper = me.spawn("agent-run", *CODING, "--grant", f"delegate,network:127.0.0.2:{port}", *agent(code))
    assert wrapper.stdout.readline() == "up\n", wrapper.stderr.read()
    parent, _ = me.ps()
    succeeded(me.ctl("kill", parent["id"]))
    assert processes_with(me.marker) == [] and wrapper.wait(200) == 123
    wait_until((me.workspace / "released").exists)
