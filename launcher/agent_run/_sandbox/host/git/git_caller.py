"""Gathers what git in a run needs from the host, so that it behaves as the caller's does."""

import os
import re
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from agent_run._policy import git_carried, paths
from agent_run._policy.facts import Facts
from agent_run._policy.git_settings import NEVER, Borrowed, CallersGit, Setting, command_of
from agent_run._policy.policy import Policy
from agent_run._policy.secret_names import is_secret_name
from agent_run._sandbox.host.files import entries, read_text, trace
from agent_run._sandbox.host.git import git_config, git_executed
from agent_run._sandbox.host.git.git_scopes import DEFAULT_SYSTEM_FILE, Config, UserConfig
from agent_run._sandbox.host.git.repository import Repository

# Whether a run could write this path when it last changed. None if that is no longer known.
WrittenByARun = Callable[[str], bool | None]

_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*-----\n?"
_MAX_HOOK_DEPTH = 3
_SIGN_LATER = "git rebase --force-rebase --gpg-sign BASE"


def gather(policy: Policy, facts: Facts, caller: Mapping[str, str], by_a_run: WrittenByARun) -> CallersGit:
    user = UserConfig(caller)
    holders = (top for top in facts.repositories if paths.within(policy.workspace, top))
    top = max(holders, key=len, default=None)
    main = Repository(top, user) if top else None
    carrier = _Carrier(policy, facts, user, by_a_run)
    of_system = user.of_system
    with_credentials = {setting.file for setting in of_system if git_carried.is_a_credential(setting)}
    # Without mounts, a file that the run may not read still exists, and git stops at it.
    may_be_unreadable = any(s.file != DEFAULT_SYSTEM_FILE or s.key.startswith("include") for s in of_system)
    skips_system = bool(facts.scratch and (with_credentials or may_be_unreadable))
    candidates = _candidates(user, reads_system=not (with_credentials or skips_system))
    settings = tuple(filter(None, map(carrier.carry, candidates)))
    stand_ins: dict[str, str] = {}
    notes = [*carrier.notes, *_signing_notes(main.config if main else Config(user.settings), user)]
    if not facts.scratch and facts.repositories:  # only a mount can put one file in another's place
        hidden = (guarded.path for guarded in (*facts.secrets, *facts.hidden) if not guarded.as_empty)
        tops, named = paths.Trees(facts.repositories), set(policy.readable)
        if files := [
            path for path in hidden if tops.hold(path) and path not in named and os.path.isfile(path)
        ]:
            from agent_run._sandbox.host.git import git_stand_ins

            stand_ins, without = git_stand_ins.for_tracked(files, facts.repositories, user, policy)
            notes += without
    return CallersGit(
        settings=settings,
        copies=carrier.copies,
        hooks=tuple(dict.fromkeys(carrier.hooks)),
        programs=carrier.programs,
        borrowed=_borrowed(facts, user, by_a_run),
        local_paths=dict(_local_paths(main)) if main else {},
        remote_urls=_remote_urls(main.config) if main and policy.routes else (),
        stand_ins=stand_ins,
        hidden_folders=tuple(g.path for g in facts.hidden if not g.as_empty and os.path.isdir(g.path)),
        system_secrets=tuple(trace(path)[0] for path in sorted(with_credentials)),
        skips_system=skips_system,
        notes=tuple(notes),
    )


def _candidates(user: UserConfig, *, reads_system: bool) -> Iterator[Setting]:
    """Git in the run reads the system's file by itself, but cannot see `~` as the caller does."""
    for key, name in (("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")):
        if os.path.isfile(default := f"{user.xdg_directory}/{name}"):
            yield Setting(key, default)
    for setting in user.settings:
        is_read_anyway = (
            setting.file == DEFAULT_SYSTEM_FILE and setting.generic_key not in git_carried.NAMES_A_PATH
        )
        if NEVER not in setting.conditions and not (reads_system and is_read_anyway):
            yield setting


class _Carrier:
    """Takes settings one by one, and collects what they name."""

    def __init__(self, policy: Policy, facts: Facts, user: UserConfig, by_a_run: WrittenByARun) -> None:
        self._policy, self._facts, self._user, self._by_a_run = policy, facts, user, by_a_run
        self.copies: dict[str, str] = {}
        self.hooks: list[str] = []
        self.programs: dict[str, tuple[str, ...]] = {}
        self.notes: list[str] = []

    def carry(self, original: Setting) -> Setting | None:
        setting = git_carried.carried(original, self._policy)
        if setting is None or any(
            map(git_carried.may_hold_a_credential, filter(_is_url, setting.conditions))
        ):
            return None
        if setting.generic_key in git_carried.NAMES_A_PATH:
            return self._with_path(setting)
        if (command := command_of(setting)) and "/" in command and setting is original:
            files = git_executed.programs_of(command, self._user, None)
            named = (path for path in files if paths.parent(path) not in self._user.search_path)
            self.programs[command] = tuple(trace(path)[0] for path in named)
        return setting

    def _with_path(self, setting: Setting) -> Setting | None:
        path = self._user.expand(setting.value or "")
        if setting.key == "safe.directory":
            return replace(setting, value=path)
        if not path.startswith("/"):
            if setting.key not in ("core.excludesfile", "core.attributesfile"):
                return setting
            path = os.path.join(self._policy.workspace, path)  # we have lines to add to these two
        real = trace(path)[0]
        if not self._may_show(path, setting):
            self.notes.append(
                f"git will go without {path}, which your {setting.key} names, as it is hidden or a run may "
                "have chosen it. If the setting is yours, set it again to the file's real path"
            )
            return None
        if setting.key in git_carried.NAMES_HOOKS:
            self.hooks += self._hooks_to_show(real, setting)
        elif os.path.isfile(real) or setting.key in ("core.excludesfile", "core.attributesfile"):
            self.copies[real] = read_text(real)
            if "PRIVATE KEY" in self.copies[real]:  # one file may serve as certificate, key and authority
                self.copies[real] = re.sub(_PRIVATE_KEY, "", self.copies[real])
        elif (setting.value or "").startswith(":(optional)"):
            return None
        return replace(setting, value=real)

    def _may_show(self, path: str, setting: Setting) -> bool:
        """A run that could edit the caller's dot files must not choose what the next is shown."""
        facts, (real, links) = self._facts, trace(path)
        if paths.within_any(
            real, (guarded.path for guarded in (*facts.secrets, *facts.hidden, *facts.state))
        ):
            return False
        workspace = self._policy.workspace
        is_new_to_the_run = not paths.within_any(real, (workspace, *self._policy.readable))
        route = [link.path for link in links]
        if is_new_to_the_run and any(paths.within(link, workspace) for link in route):
            return False  # a checkout can bring such a link, and history would not show that
        for deciding in (*route, trace(setting.file)[0]) if setting.file else route:
            if paths.parent(deciding) in facts.homes:
                continue
            was_written = self._by_a_run(deciding)
            if was_written is None:
                was_written = is_new_to_the_run and paths.within(deciding, workspace)
            if was_written:
                return False
        return True

    def _hooks_to_show(self, directory: str, setting: Setting) -> list[str]:
        """Hooks often load files beside them, but a directory that serves other ends stays closed."""
        if not os.path.isdir(directory):
            return []
        private = (*self._facts.homes, self._user.xdg_directory, self._policy.workspace, *self._user.files)
        hooks = f"{directory}/hooks" if setting.key == "init.templatedir" else directory
        named = [entry.path for entry in entries(hooks) if entry.name in git_executed.HOOKS]
        targets = [trace(path)[0] for path in named if self._may_show(path, setting) and os.path.isfile(path)]
        if any(paths.within(trace(path)[0], directory) for path in private):
            return targets
        return [*_without_secrets(directory), *(path for path in targets if os.access(path, os.X_OK))]


def _without_secrets(directory: str, depth: int = _MAX_HOOK_DEPTH) -> list[str]:
    """The directory itself or, if it holds a secret, the rest of it piece by piece."""
    pieces, is_whole = [], True
    for entry in entries(directory):
        if _is_secret(entry):
            is_whole = False
        elif entry.is_dir(follow_symlinks=False) and depth:
            inner = _without_secrets(entry.path, depth - 1)
            pieces += inner
            is_whole = is_whole and inner == [entry.path]
        elif not entry.is_symlink():
            pieces.append(entry.path)
    return [directory] if is_whole else pieces


def _is_secret(entry: os.DirEntry[str]) -> bool:
    if entry.name == "config":  # a template's
        pairs, _ = git_config.parse_what_is_valid(read_text(entry.path))
        return any(git_carried.is_a_credential(Setting(key, value)) for key, value in pairs)
    return entry.name == ".git" or is_secret_name(entry.name)


def _is_url(condition: str) -> bool:
    return condition.startswith("hasconfig:")


def _signing_notes(config: Config, user: UserConfig) -> list[str]:
    if not config.is_on("commit.gpgsign"):
        return []
    if config.in_force("commit.gpgsign")[-1].file in ("", *set(user.files) - {DEFAULT_SYSTEM_FILE}):
        return [
            f"commits in this run are not signed, as it has no signing key. Sign them later: {_SIGN_LATER}"
        ]
    return [
        "git is set to sign commits here, and this run has no signing key. Commit with --no-gpg-sign, and "
        f"sign later: {_SIGN_LATER}"
    ]


def _local_paths(repository: Repository) -> Iterator[tuple[str, str]]:
    """Git goes on if one of these is missing. An agent may have named them, so none is shown."""
    user = repository.user
    for setting in repository.config.in_force():
        if not setting.value or setting.file in ("", *user.files):
            continue
        if setting.key in ("core.hookspath", "core.excludesfile", "core.attributesfile"):
            named = [os.path.join(repository.top, user.expand(setting.value))]
        elif setting.key == "include.path":
            named = [os.path.join(os.path.dirname(setting.file), user.expand(setting.value))]
        elif setting.generic_key == "filter.*.clean" and "/" in setting.value:
            named = list(git_executed.programs_of(setting.value, user, repository.top))
        else:
            continue
        yield from (
            (trace(path)[0], setting.key) for path in named if path != os.devnull and os.path.exists(path)
        )


def _remote_urls(config: Config) -> tuple[str, ...]:
    keys = ("remote.*.url", "remote.*.pushurl", "submodule.*.url")
    return tuple(setting.value or "" for setting in config.in_force() if setting.generic_key in keys)


def _borrowed(facts: Facts, user: UserConfig, by_a_run: WrittenByARun) -> tuple[Borrowed, ...]:
    stores = dict.fromkeys(f"{Repository(top, user).common}/objects" for top in facts.repositories)
    borrowers = [store for store in stores if os.path.exists(f"{store}/info/alternates")]
    if not borrowers:
        return ()
    from agent_run._sandbox.host.git.git_alternates import borrowed_by

    return borrowed_by(borrowers, by_a_run)
