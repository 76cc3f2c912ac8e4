"""An imagined Mac, and its golden profiles. To write those anew, run this in the checkout:

PYTHONPATH=launcher:tests .venv-dev/bin/python -m seatbelt.examples
"""

from pathlib import Path

from agent_run._policy.facts import STATE, Facts, Guarded
from agent_run._policy.policy import Link
from agent_run._sandbox.seatbelt import macos_paths
from agent_run._sandbox.seatbelt.backend import BACKEND
from agent_run._sandbox.seatbelt.planner import SeatbeltPlanner
from agent_run._sandbox.seatbelt.survey import profile_for
from seatbelt.plans import policy_for

GOLDEN = Path(__file__).parent / "golden"
HOME = "/Users/ada"
WORKSPACE = f"{HOME}/code/project"
MAC = Facts(
    cgroup_problem=BACKEND.assumed_kernel.cgroup_problem,
    scratch="/private/var/tmp/agent-run-0",
    homes=(HOME,),
    system=macos_paths.SYSTEM_TREES,
    toolchains=("/Applications/Xcode.app", f"{HOME}/.nvm"),
    links=(Link(f"{HOME}/bin", ".nvm/bin"),),
    state=(Guarded(f"{HOME}/.local/state/agent-run", STATE),),
    launcher=(Guarded(f"{HOME}/.local/pipx/venvs/agent-run/lib", "the launcher's own code"),),
    hidden=(Guarded(f"{WORKSPACE}/data/private", "hidden by --hide", as_empty=True),),
    secrets=tuple(
        Guarded(path, "a secret") for path in (f"{WORKSPACE}/.env", f"{HOME}/.ssh", f"{HOME}/.config/gh")
    ),
    protected=tuple(Guarded(f"{WORKSPACE}/.git/{name}", "executed") for name in ("config", "hooks")),
)
GRANTS = {
    "bare": (),
    "every-grant": (
        "workspace_rw,subprocess,network",
        f"read:{HOME}/.config",
        f"write:{HOME}/.local/state",
        "socket:/private/tmp/.s.PGSQL.5432",
    ),
}


def plan_on_a_mac(*grants):
    return SeatbeltPlanner(policy_for(WORKSPACE, grants), MAC).compile()


def golden_text(name):
    profile = profile_for(plan_on_a_mac(*GRANTS[name]))
    return profile.text + "\n" + "".join(f"; -D {key}={path}\n" for key, path in profile.parameters.items())


if __name__ == "__main__":
    for name in GRANTS:
        (GOLDEN / f"{name}.sbpl").write_text(golden_text(name))
