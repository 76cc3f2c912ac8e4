"""Which of a run's changes to a repository's configuration are kept when its attempt ends.

A setting is kept only if it can make the host neither execute anything nor talk to a new address.
"""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

Pairs = Iterable[tuple[str, str | None]]
Values = dict[str, list[str | None]]  # a key can have several. With none, it is unset
Upstreams = set[str | None]  # what a branch may name as its remote

MAX_CHANGES = 1000
WORKTREE_CONFIG = "extensions.worktreeconfig"
_BOOLEAN = "(?i:true|false|yes|no|on|off|1|0)"
_REBASE = f"{_BOOLEAN}|merges|interactive"
_NAME = r"(?!-)(?!.*\.\.)[^\x00-\x20\x7f-\x9f~^:?*\[\\]{1,255}"  # of a branch or a remote
_UPSTREAM = "branch.*.remote"
# Each key, with * for a branch or a remote, and what its value must be.
KEPT = {
    _UPSTREAM: "(a remote that the repository has already)",
    "branch.*.merge": f"refs/{_NAME}",
    "branch.*.rebase": _REBASE,
    "branch.*.description": r"[^\x00-\x08\x0b-\x1f\x7f-\x9f]{0,4096}",
    "branch.*.gh-merge-base": _NAME,
    "branch.*.vscode-merge-base": _NAME,
    "remote.*.fetch": rf"\+?refs/heads/(\*|{_NAME}):refs/remotes/REMOTE/\1",
    "remote.*.promisor": "true",
    "remote.*.partialclonefilter": "blob:none|blob:limit=[0-9]{1,12}[kmg]?|tree:[0-9]{1,3}",
    "pull.rebase": _REBASE,
    "pull.ff": f"{_BOOLEAN}|only",
    "push.autosetupremote": _BOOLEAN,
    "core.sparsecheckout": _BOOLEAN,
    "core.sparsecheckoutcone": _BOOLEAN,
    "index.sparse": _BOOLEAN,
    "lfs.repositoryformatversion": "0",
}
_WORD, _TEXT = "[A-Za-z0-9]{1,32}", r"[^\x00-\x1f\x7f-\x9f]{0,4096}"
# `NAME::` and an unknown scheme both make git start the program git-remote-NAME.
_ADDRESS = rf"(?!-)(?![^/]*::)(?:(?=(?:https?|ssh|git|file)://)|(?![^/]*://)){_TEXT}"
_SWITCHES = (
    "core.filemode", "core.bare", "core.logallrefupdates", "core.symlinks", "core.ignorecase",
    "core.precomposeunicode", "core.autocrlf", "core.safecrlf", "core.eol", "core.quotepath",
    "core.sharedrepository", "core.repositoryformatversion", "commit.gpgsign", "tag.gpgsign", "gc.auto",
    "maintenance.auto", "push.default", "remote.*.mirror", "receive.denynonfastforwards",
    "extensions.objectformat", "extensions.refstorage", "extensions.relativeworktrees", WORKTREE_CONFIG,
)  # fmt: skip
# A repository that the run has made is nobody's yet, so it also keeps what `git init` and `git clone` write.
_IN_A_NEW_REPOSITORY = {
    **KEPT,
    **dict.fromkeys(_SWITCHES, _WORD),
    **dict.fromkeys(("user.name", "user.email", "submodule.active", "submodule.*.active"), _TEXT),
    **dict.fromkeys(("remote.*.url", "remote.*.pushurl", "submodule.*.url"), _ADDRESS),
    **dict.fromkeys((_UPSTREAM, "init.defaultbranch", "extensions.partialclone"), _NAME),
    "remote.*.fetch": _TEXT,
    "remote.*.tagopt": "--tags|--no-tags",
}


class Merge(Struct, frozen=True):
    kept: Values
    refused: list[str]
    overruled: list[str]  # the host has changed these too
    redirected: list[str] = []  # kept, but a branch now pulls from and pushes to another remote


def by_key(pairs: Pairs) -> Values:
    values: Values = {}
    for key, value in pairs:
        values.setdefault(key, []).append(value)
    return values


def merge(at_start: Values, of_run: Values, of_host: Values, *, may_add_worktree_config: bool) -> Merge:
    """`may_add_worktree_config` says that the files which that extension would bring in are harmless."""
    keys = [key for key in at_start | of_run if of_run.get(key) not in (at_start.get(key), of_host.get(key))]
    overruled = [key for key in keys if of_host.get(key) != at_start.get(key)]
    changes = {key: of_run.get(key, []) for key in keys if of_host.get(key) == at_start.get(key)}
    if len(changes) > MAX_CHANGES:
        return Merge({}, list(changes), overruled)
    remotes = _remotes(of_host)
    # A branch may name an address in place of a remote, and takes that along when it is renamed.
    upstreams = {".", *remotes, *(of_host[key][-1] for key in of_host if _split(key)[0] == _UPSTREAM)}
    kept = {key: values for key, values in changes.items() if _is_kept(key, values, remotes, upstreams)}
    if may_add_worktree_config and changes.get(WORKTREE_CONFIG) == ["true"]:
        kept[WORKTREE_CONFIG] = ["true"]
    removed_remotes = _remotes(at_start) - _remotes(of_run)
    for key in (key for key in changes if _split(key)[0] == _UPSTREAM):
        if not changes[key] and at_start[key][-1] in removed_remotes:
            kept.pop(key, None)  # the remote stays, so its branches still follow it
        if key not in kept:
            kept.pop(f"branch.{_split(key)[1]}.merge", None)  # it would name a branch of the wrong remote
    redirected = [key for key in kept if _is_redirected(key, kept[key], of_host, upstreams)]
    return Merge(kept, [key for key in changes if key not in kept], overruled, redirected)


def _remotes(values: Values) -> set[str]:
    return {_split(key)[1] for key in values if _split(key)[0] == "remote.*.url"}


def _is_redirected(key: str, values: Sequence[str | None], of_host: Values, upstreams: Upstreams) -> bool:
    """A branch with no upstream is pushed to `origin`."""
    if _split(key)[0] != _UPSTREAM or not values or len(upstreams - {"."}) < 2:
        return False
    return values[-1] not in (".", of_host.get(key, ["origin"])[-1])


def are_harmless(values: Values) -> bool:
    return all(_is_kept(key, values[key], set(), {"."}) for key in values)


def suits_a_new_repository(key: str, value: str | None) -> bool:
    pattern = _IN_A_NEW_REPOSITORY.get(_split(key)[0])
    return pattern is not None and bool(re.fullmatch(pattern, "true" if value is None else value))


def _split(key: str) -> tuple[str, str]:
    """The key as KEPT has it, and what * stands for."""
    section, _, rest = key.partition(".")
    subsection, dot, name = rest.rpartition(".")
    return f"{section}.*.{name}" if dot else key, subsection


def _is_kept(key: str, values: Sequence[str | None], remotes: set[str], upstreams: Upstreams) -> bool:
    form, subject = _split(key)
    if form not in KEPT or len(values) > MAX_CHANGES or ("*" in form and not re.fullmatch(_NAME, subject)):
        return False
    if form.startswith("remote.") and not (values and subject in remotes):
        return False  # the host's remotes stay whole
    if form == _UPSTREAM:
        return upstreams.issuperset(values)
    pattern = KEPT[form].replace("REMOTE", re.escape(subject))
    return all(value is not None and re.fullmatch(pattern, value) for value in values)
