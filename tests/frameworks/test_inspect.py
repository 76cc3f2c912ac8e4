import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import OutputLimitExceededError, SandboxTimeoutError, SandboxUnavailableError

from agent_run import PolicyError, SwitchedOff, switch
from agent_run.integrations.inspect import _Environment
from frameworks.common import DENIAL, FLOOD, Tree, example
from frameworks.inspect_model import scripted
from support.account import succeeded
from support.installation import CHECKOUT

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("project")]


@pytest.fixture(autouse=True)
def workspaces(tmp_path, monkeypatch):
    (path := tmp_path / "workspaces").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return lambda: list(path.glob("agent-run-sample-*"))


@pytest.fixture
async def environment(project):
    environments = await _Environment.sample_init("task", None, {})
    yield environments["default"]
    await _Environment.sample_cleanup("task", None, environments, False)


def answers(command, config, samples=1):
    task = inspect_ai.Task(
        dataset=[Sample("go") for _ in range(samples)],
        solver=[use_tools(bash()), generate()],
        sandbox=("agent-run", config),
    )
    (log,) = inspect_ai.eval(task, model=scripted(command))
    assert log.status == "success", log.error
    return [sample.output.completion for sample in log.samples]


def test_the_example(capsys):
    exec(example("Inspect"), {"model": scripted("cat notes.txt")})
    assert capsys.readouterr().out.split()[-1] == "1.0"


def test_the_example_finds_the_sandbox_type_through_the_wheel(tmp_path):
    def python(*arguments, **options):
        return succeeded(
            subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
        )

    site = tmp_path / "site"
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl"))
    code = example("Inspect")
    # Without the guard, nothing imports the adapter.
    code = re.sub(r"from agent_run.*\n|setup=guard\(\), ", "", code)
    assert "agent_run" not in code
    before = (
        f"import runpy, sys\nscripted = runpy.run_path({str(Path(__file__).with_name('inspect_model.py'))!r})"
    )
    before += "['scripted']\nmodel = scripted('cat notes.txt')\n"
    after = "print(sys.modules['agent_run.integrations.inspect'].__file__)"
    output = python("-c", before + code + after, env=os.environ | {"PYTHONPATH": str(site)})
    assert output.split()[-2:] == ["1.0", str(site / "agent_run/integrations/inspect.py")]


def test_denials_reach_the_model_and_the_config_is_a_profile(project):
    (project / "bare.toml").write_text("version = 1\n")
    assert DENIAL in answers("/bin/true | /bin/true", "bare.toml")[0]
    assert "`workspace_rw`" in answers("touch file", "readonly")[0]
    assert "agent-run:" not in answers("touch file | /bin/true", "coding")[0]


def test_each_sample_has_a_workspace_of_its_own(workspaces):
    first, second = answers("mkdir mine && pwd", None, samples=2)
    assert first != second and "agent-run-sample-" in first and "agent-run-sample-" in second
    assert not workspaces()


async def test_cleaning_up_follows_no_link(project, workspaces):
    (outside := project / "outside").touch(0o400)
    environments = await _Environment.sample_init("task", None, {})
    script = f"mkdir locked && ln -s {outside} locked/link && chmod 0 locked"
    assert (await environments["default"].exec(["sh", "-c", script])).success
    await _Environment.sample_cleanup("task", None, environments, True)
    assert not workspaces() and outside.stat().st_mode & 0o777 == 0o400


async def test_a_bad_profile_leaves_no_workspace(workspaces):
    with pytest.raises(PolicyError, match="coding"):
        await _Environment.sample_init("task", "codign", {})
    assert not workspaces()


async def test_a_timeout_kills_real_children(environment):
    tree = Tree()
    task = await tree.start(environment.exec(["sh", "-c", tree.command], timeout=3))
    with pytest.raises(SandboxTimeoutError) as timeout:
        await task
    assert not tree.children()
    assert timeout.value.truncated_output.startswith("started\n")
    assert (await environment.exec(["true"])).success


async def test_cancelling_kills(environment):
    tree = Tree()
    await tree.check_that_cancelling_kills(environment.exec(["sh", "-c", tree.command]))


async def test_off_ends_it_for_good(environment):
    tree = Tree()
    task = await tree.start(environment.exec(["sh", "-c", tree.command]))
    await switch.aoff()
    with pytest.raises(SandboxUnavailableError, match="toggle-killed"):
        await task
    assert not tree.children()
    with pytest.raises(SwitchedOff):
        await _Environment.sample_init("task", None, {})
    await switch.aon()
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])
    with pytest.raises(SandboxUnavailableError):
        await environment.write_file("file", "")


async def test_too_much_output_raises(environment):
    with pytest.raises(OutputLimitExceededError):
        await environment.exec(["sh", "-c", FLOOD])


def test_a_nul_from_the_model_does_not_end_the_sample():
    assert "null byte" in answers("echo \0", None)[0]
