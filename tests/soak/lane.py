"""The process that runs trials. It reads a trial's number on each line, and answers with a line of JSON."""

import faulthandler
import importlib
import json
import logging
import os
import random
import sys
import traceback
from pathlib import Path

from soak import Failure, Lane, enter
from soak.configurations import CONFIGURATIONS, mismatch
from support.account import Account


def main(name: str, configuration: str, seed: str, directory: str) -> None:
    numbers, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()  # the monitor sends SIGABRT to a trial that is out of time
    logging.basicConfig(format="%(message)s")

    wanted = CONFIGURATIONS[configuration]
    account = Account(os.geteuid(), Path(sys.prefix), Path(directory, "account"))
    lane = Lane(wanted.backend, wanted.has_cgroup, Path(directory), account)
    enter(account)
    with lane.fresh_account() as probe:
        problem = mismatch(probe, wanted)
    assert not problem, problem
    module = importlib.import_module(f"soak.{name}")
    print("{}", file=answers)

    for number in map(int, numbers):
        try:
            answer = {"moments": list(module.trial(lane, random.Random(f"{seed}/{name}/{number}")))}
        except Failure as failure:
            answer = {"failure": str(failure)}
        except Exception:
            answer = {"failure": traceback.format_exc()}
        print(json.dumps(answer), file=answers)
