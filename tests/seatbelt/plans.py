"""Plans for a Mac, made on any host, and the model of Seatbelt under each."""

import os

from msgspec.structs import replace

from agent_run._policy.grants import parse_grants
from agent_run._policy.options import build_policy
from agent_run._sandbox.host.survey import Surroundings
from agent_run._sandbox.seatbelt.backend import BACKEND
from agent_run._sandbox.seatbelt.survey import profile_for
from seatbelt.evaluator import Sandbox

FROM_THE_LAUNCH = {"RUN_MARKER": "run.1", "COMMAND_MARKER": "run.1.command.1", "TERMINAL": "/dev/ttys001"}


def policy_for(workspace, grants=(), hide=(), env=()):
    parsed = tuple(grant for text in grants for grant in parse_grants(text))
    return build_policy(
        {"grants": parsed, "hide": tuple(hide), "env": tuple(env)}, ("true",), cwd=str(workspace)
    )


def surveyed(directory, workspace, grants=(), hide=(), env=(), **environment):
    """From real files. `directory` holds `home` and `state`."""
    policy = policy_for(workspace, grants, hide, env)
    caller = {"HOME": f"{directory}/home", "PATH": os.defpath, **environment}
    around = Surroundings(caller, BACKEND.assumed_kernel, [f"{directory}/state"], f"{directory}/scratch")
    around = replace(around, private_in_home=BACKEND.planner.known.private_in_home)
    return BACKEND.planner(policy, BACKEND.survey(policy, around)).compile()


def confined(plan, change=str):
    profile = profile_for(plan)
    return Sandbox(change(profile.text), profile.parameters | FROM_THE_LAUNCH)
