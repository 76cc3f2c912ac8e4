"""scripts/benchmark [NAME...]: measures the installed wheel beside its baselines, in one run."""

import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    against_peers,
    background,
    budgets,
    core,
    fleet,
    inside,
    loop,
    loopback,
    private_tmp,
    proxy,
    rules,
    scale,
    search,
    snapshot,
    stages,
    startup,
    tenfold,
    tracing,
)
from support.account import Account
from support.installation import install

benchmarks = {
    benchmark.__name__: benchmark
    for module in (
        startup,
        core,
        against_peers,
        background,
        proxy,
        budgets,
        rules,
        loop,
        loopback,
        scale,
        tenfold,
        search,
        snapshot,
        fleet,
        inside,
        stages,
        tracing,
        private_tmp,
    )
    for benchmark in module.BENCHMARKS
}
if unknown := set(sys.argv[1:]) - set(benchmarks):
    sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {' '.join(benchmarks)}")
with tempfile.TemporaryDirectory(prefix="agent-run-benchmark-") as base:
    venv = install(Path(base))
    print(f"Linux {platform.release()}, {os.cpu_count()} cores, uid {os.geteuid()}")
    for name in dict.fromkeys(sys.argv[1:] or benchmarks):
        account = Account(os.geteuid(), venv, Path(base, name))
        os.environ["AGENT_RUN_HOME"] = str(account.state)
        try:
            benchmarks[name](account)
        finally:
            account.close()
