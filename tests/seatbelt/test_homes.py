"""A kept home under the model of Seatbelt."""

from msgspec.structs import replace

from agent_run._sandbox.host.survey import Surroundings
from agent_run._sandbox.seatbelt.backend import BACKEND
from seatbelt.plans import confined, policy_for


def test_only_the_runs_own_home_is_opened_in_the_state_directory(tmp_path):
    top = tmp_path.resolve()
    for name in ("home", "project", "state/homes/mine/home"):
        (top / name).mkdir(parents=True)
    policy, mine = policy_for(top / "project", [f"read:{top}"]), f"{top}/state/homes/mine/home"
    around = Surroundings({"HOME": f"{top}/home"}, BACKEND.assumed_kernel, [f"{top}/state"], f"{top}/scratch")
    facts = replace(BACKEND.survey(policy, around), kept_home=mine)
    sandbox = confined(BACKEND.planner(policy, facts).compile())
    for operation in ("file-read-data", "file-write-data"):
        assert sandbox.allows(operation, path=f"{mine}/file")
        for other in ("switch", "homes/mine/about.json", "homes/theirs/home/file"):
            assert not sandbox.allows(operation, path=f"{top}/state/{other}")
    assert not sandbox.allows("file-write-unlink", path=mine)
