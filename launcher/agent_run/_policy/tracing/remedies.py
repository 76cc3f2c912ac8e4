"""Why a file was denied, and the grant that would really allow it."""

from agent_run._policy import git_layout, known_paths, paths
from agent_run._policy.explain import Answer, explain_path
from agent_run._policy.facts import HOST_SOCKET, Facts
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.plan import CLOSED_TMP, Plan
from agent_run._policy.policy import Policy
from agent_run._policy.secret_names import is_env_file
from agent_run._policy.tracing.access import Access, FileDenial, Host

STAND_IN = "the run has a stand-in for it"
_EXECUTED = "the host may execute it later"


class Remedies:
    def __init__(self, policy: Policy, facts: Facts, plan: Plan, host: Host) -> None:
        self._policy, self._facts, self._plan, self._host = policy, facts, plan, host
        self._tree = MountTree(plan.mounts)
        self._protects = "protected-paths" not in plan.missing

    def is_private_copy(self, path: str) -> bool:
        return self._tree.covering(path).why == git_layout.CONFIG_COPY

    def explain(self, access: Access, path: str, real: str, *, on_folder: bool) -> FileDenial:
        """`path` may lead to `real` through links that the run cannot see. A grant must then name those."""

        def denial(why: str, grant: str | None = None, guard: str | None = None) -> FileDenial:
            return FileDenial(access.code, path, access.program, why, grant, guard)

        is_new_in_tmp = paths.parent(path) in known_paths.SCRATCH and self._host.kind(real) is None
        if is_new_in_tmp and self._tree.covering(path).why == CLOSED_TMP:
            return denial(CLOSED_TMP)
        kind = "socket" if access.action == "connect" else access.code
        answer = self._answer(kind, real)
        if not answer.allowed and answer.fix is None:
            return denial(answer.reason)
        if guarded := self._guard(kind, real):
            return denial(guarded[1], guard=guarded[0])
        if answer.allowed and path == real and not on_folder:
            return denial(STAND_IN)
        if on_folder and self._tree.covering(paths.parent(path)).kind == "write":
            return denial("it holds a protected or hidden path, so it must stay where it is")
        target = paths.parent(path) if on_folder else path
        if kind == "write" and self._takes_workspace_rw(target):
            return denial("the workspace is read-only", "workspace_rw")
        if self._host.kind(real) == "device":
            kind = "write"  # no other grant opens a device
        while not target.isprintable():  # such a name could be neither logged nor pasted
            target = paths.parent(target)
        if obstacle := self._obstacle(kind, self._host.real(target)):
            way_round = ". Create it first, and grant that" if self._host.kind(real) is None else ""
            return denial(obstacle + way_round)
        return denial("not granted" if answer.allowed else answer.reason, f"{kind}:{target}")

    def _takes_workspace_rw(self, path: str) -> bool:
        workspace = self._policy.workspace
        return (
            paths.within(path, workspace) and self._answer("write", workspace).fix == "--grant workspace_rw"
        )

    def _answer(self, kind: str, path: str) -> Answer:
        answers = explain_path(path, self._plan, self._policy, self._facts, is_socket=kind == "socket")
        return answers[-1 if kind == "write" else 0]

    def _guard(self, kind: str, path: str) -> tuple[str, str] | None:
        """A grant that names such a path opens it. But a run chooses its denials, so none is offered."""
        facts = self._facts
        for secret in facts.secrets:
            if paths.within(path, secret.path) and secret.why != HOST_SOCKET:
                return "secret", secret.why
        if is_env_file(paths.basename(path)) and self._host.kind(path) == "file":
            return "secret", "a file of secrets"
        if kind != "write":
            return None
        for guarded in facts.protected if self._protects else ():
            if paths.within(path, guarded.path):
                return "protected", guarded.why
        for home in facts.homes:
            is_start_up_file = paths.parent(path) == home and paths.basename(path).startswith(".")
            if is_start_up_file and self._host.kind(path) == "file":
                return "protected", "a settings file in the home directory"
            if paths.within_any(path, (paths.join(home, name) for name in known_paths.HOME_PROTECTED)):
                return "protected", _EXECUTED
        return None

    def _obstacle(self, kind: str, path: str) -> str | None:
        """Why a launch with this grant would be refused."""
        answer, facts = self._answer(kind, path), self._facts
        if not answer.allowed and answer.fix is None:
            return answer.reason
        if path == "/dev" or (kind == "write" and path == "/"):
            return f"{path} cannot be granted"
        if kind == "write" and not self._protects:
            for guarded in (*facts.state, *facts.hidden, *facts.secrets):
                if paths.within(guarded.path, path) and not guarded.is_secondary:
                    return f"{path} holds {guarded.why}, so this backend cannot make it writable"
        return None
