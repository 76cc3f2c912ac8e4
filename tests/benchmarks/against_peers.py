"""/bin/true with a writable workspace and no network. agent-run has its cgroup and its audit log on."""

import agent_run
from benchmarks import peers
from benchmarks.measure import report, timed

GRANTS = ["workspace_rw", "subprocess"]


def in_bursts(actions, length, rounds):
    """Back to back within a burst, so that work put off until after a call is paid for by the next."""
    samples = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            action()
            samples[name] += [timed(action)() for _ in range(length)]
    return samples


def sandbox_exec(account):
    workspace = account.workspace
    with (
        agent_run.Sandbox(grants=GRANTS, workspace=workspace) as box,
        agent_run.Sandbox(grants=["workspace_rw"], workspace=workspace) as strict,
    ):
        actions = {
            "nono-py sandboxed_exec": peers.nono(workspace),
            "Sandbox.exec": lambda: peers.checked(box.exec(["/bin/true"]).exit_code),
            "Sandbox.exec, without subprocess": lambda: peers.checked(strict.exec(["/bin/true"]).exit_code),
            "subprocess.run, unconfined": peers.command("/bin/true"),
        }
        targets = {"Sandbox.exec": 0.6}
        report("A command in an open sandbox", in_bursts(actions, 25, 20), targets)


def warm_run(account):
    def ours():
        peers.checked(agent_run.run(["/bin/true"], grants=GRANTS, workspace=account.workspace).exit_code)

    actions = {
        "bubblewrap --unshare-all": peers.bubblewrap(account.workspace),
        "agent_run.run": ours,
        "sandlock": peers.sandlock(account.workspace),
    }
    report("A new sandbox from Python", in_bursts(actions, 10, 15), {"agent_run.run": 1.5})


BENCHMARKS = (sandbox_exec, warm_run)
