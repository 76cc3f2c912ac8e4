"""What becomes of a layout under Landlock alone, which can allow a tree but cannot deny beneath it.

A read-only tree with something hidden in it is allowed entry by entry. A writable one cannot be, since new
files must work there too.
"""

from __future__ import annotations

from collections.abc import Sequence

from agent_run._policy import paths
from agent_run._policy.facts import SCRATCHES, STATE, Facts, Guarded
from agent_run._policy.mount_tree import FROM_HOST, Mount, MountTree
from agent_run.errors import Unenforceable

_OTHERWISE = "or allow user namespaces (see: agent-ctl doctor)"


def can_hide(view: MountTree, guarded: Guarded) -> bool:
    """False for a secondary protection. Anything else that would stay open refuses the launch."""
    tree = view.covering(guarded.path)
    if tree.kind != "write":
        return True
    if guarded.is_secondary:
        return False
    move = {STATE: "Set AGENT_RUN_HOME elsewhere, make", SCRATCHES: "Make"}.get(
        guarded.why, "Move it out, make"
    )
    raise Unenforceable(
        f"{guarded.path} is {guarded.why}, and the landlock backend cannot hide it inside the writable "
        f"{tree.path}. {move} less writable, {_OTHERWISE}"
    )


def refuse_replaceable_state(view: MountTree, facts: Facts) -> None:
    for link in (link for guarded in facts.state for link in guarded.links):
        if view.covering(link.path).kind == "write":
            raise Unenforceable(
                f"the launcher's state is reached through the link {link.path}, which the landlock backend "
                f"cannot keep this run from replacing. Set AGENT_RUN_HOME to its real path, {_OTHERWISE}"
            )


def refuse_hide_patterns(view: MountTree, facts: Facts) -> None:
    for guarded in facts.hidden:
        if view.shows(guarded.path):
            raise Unenforceable(
                f"--hide matches {guarded.path}, and the landlock backend cannot hide it inside the allowed "
                f"{view.covering(guarded.path).path}. Move it out, {_OTHERWISE}"
            )


def listed_by_proxy(mounts: Sequence[Mount], facts: Facts) -> tuple[str, ...]:
    """Readable directories that get no rule, because the right to list one extends to all beneath it."""
    view = MountTree(mounts)
    public = {secret.path for secret in facts.secrets if secret.is_name_public}
    closed = [mount.path for mount in mounts if mount.kind == "empty" and mount.path not in public]
    above = {path for end in closed for path in paths.ancestors(end) if view.covering(path).kind in FROM_HOST}
    return tuple(sorted({*above, *facts.entries}))
