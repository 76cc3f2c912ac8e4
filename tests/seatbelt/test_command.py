import json
import os
import subprocess
import sys
import zipfile

import pytest

from agent_run._sandbox.seatbelt.sbpl import FRAGMENTS
from seatbelt.evaluator import Sandbox
from seatbelt.plans import FROM_THE_LAUNCH
from support.installation import CHECKOUT


@pytest.fixture
def workspace(tmp_path):
    path = tmp_path.resolve() / 'a "quoted\x1b) name'
    path.mkdir()
    return path


def python(code, *arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT / "launcher")}
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_dry_run_prints_the_profile_on_any_host_and_starts_nothing(workspace):
    main = "from agent_run._cli.run.main import main; main()"
    options, command = ("--dry-run", "--platform", "macos", "--grant", "workspace_rw"), ("--", "touch", "ran")
    plan = json.loads(python(main, *options, "--json", *command, cwd=workspace))
    profile, parameters = plan["seatbelt"]["profile"], plan["seatbelt"]["parameters"]
    sandbox = Sandbox(profile, parameters | FROM_THE_LAUNCH)
    assert plan["isolation"] == "seatbelt"
    assert sandbox.allows("file-write-create", path=f"{workspace}/new") and not sandbox.allows("process-fork")

    printed = python(main, *options, *command, cwd=workspace)
    assert "  (deny default)\n" in printed and "\x1b" not in printed
    assert all(f"\n  {name} " in printed for name in parameters)
    assert not os.listdir(workspace)


def test_planning_for_linux_loads_no_seatbelt_code(workspace):
    code = """
import os, sys
from agent_run._cli.run.launching import request_from
from agent_run._state.store import Store
from agent_run._supervisor.admission import resolve
from agent_run._supervisor.preparation import preview
request = request_from({}, ["true"])
preview(resolve(request, Store())[0], request, Store(), sys.argv[1])
print(*(name for name in sys.modules if name.endswith(("seatbelt.survey", "seatbelt.sbpl"))))
"""
    # A Mac's own launch may load them with the rest.
    is_loaded = bool(python(code, "linux", cwd=workspace).split())
    assert not is_loaded or sys.platform == "darwin"
    assert len(python(code, "macos", cwd=workspace).split()) == 2


def test_the_wheel_carries_the_fragments_where_the_launcher_looks(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    code = "from agent_run._sandbox.seatbelt.survey import *; "
    code += "print(data_directory('seatbelt'), *fragments(), sep='\\n')"
    directory, *names = python(code, cwd=tmp_path / "installed").splitlines()
    assert os.path.samefile(directory, tmp_path / "installed/agent_run/seatbelt")
    assert names == list(FRAGMENTS)
