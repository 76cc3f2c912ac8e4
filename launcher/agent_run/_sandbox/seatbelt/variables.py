"""The environment variables that lead programs away from what a profile closes."""

from agent_run._policy.environment import home_for_java_tools
from agent_run._policy.plan import Plan

# FSEvents would tell a run the names of files anywhere in the account. These make watchers poll.
_POLLING = {
    "CHOKIDAR_USEPOLLING": "1",
    "WATCHPACK_POLLING": "true",
    "WATCHFILES_FORCE_POLLING": "true",
    "DOTNET_USE_POLLING_FILE_WATCHER": "1",
    "TSC_WATCHFILE": "DynamicPriorityPolling",
    "TSC_WATCHDIRECTORY": "RecursiveDirectoryUsingDynamicPriorityPolling",
}


def for_plan(plan: Plan, certificates: str) -> dict[str, str]:
    """`certificates` is a file of trusted roots, or empty if the run names its own."""
    variables = _POLLING | home_for_java_tools(plan.home) | {
        # Each of these ignores $TMPDIR or $HOME.
        "CLAUDE_CODE_TMPDIR": plan.tmp,
        "TMPPREFIX": f"{plan.tmp}/zsh",
        "xcrun_db": f"{plan.tmp}/xcrun_db",
        "CFFIXED_USER_HOME": plan.home,
    }  # fmt: skip
    # trustd fetches the URLs that a certificate names, which would be a way round the proxy. Given a file of
    # roots, Codex and Go 1.27 check certificates themselves.
    if plan.proxy and not plan.network:
        variables["GODEBUG"] = "x509sslcertoverrideplatform=1"
        if certificates:
            variables["SSL_CERT_FILE"] = certificates
    return variables
