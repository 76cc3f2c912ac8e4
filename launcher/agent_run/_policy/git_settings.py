"""Settings in git's configuration: which of them are commands, and how to write them down."""

import itertools
from collections.abc import Iterable

from msgspec import Struct

from agent_run._policy.policy import Link

Pairs = list[tuple[str, str | None]]  # keys and values, in the order of a file

NEVER = ""  # the condition of a file that git does not read at present

# A star stands for any subsection.
_COMMANDS = frozenset({
    "core.fsmonitor", "core.editor", "core.pager", "core.sshcommand", "core.askpass", "core.gitproxy",
    "core.alternaterefscommand", "sequence.editor", "interactive.difffilter", "hook.*.command",
    "filter.*.clean", "filter.*.smudge", "filter.*.process", "diff.external", "diff.*.command",
    "diff.*.textconv", "merge.*.driver", "difftool.*.cmd", "difftool.*.path", "mergetool.*.cmd",
    "mergetool.*.path", "gpg.program", "gpg.*.program", "gpg.*.defaultkeycommand", "credential.helper",
    "credential.*.helper", "remote.*.uploadpack", "remote.*.receivepack", "uploadpack.packobjectshook",
    "gc.recentobjectshook", "trailer.*.cmd", "trailer.*.command", "tar.*.command", "browser.*.cmd",
    "browser.*.path", "man.*.cmd", "man.*.path", "guitool.*.cmd", "instaweb.httpd", "imap.tunnel",
    "lfs.*.path", "lfs.*.clean", "lfs.*.smudge",
    *(
        f"sendemail.{identity}{name}"
        for identity in ("", "*.")
        for name in ("tocmd", "cccmd", "headercmd", "sendmailcmd", "smtpserver")
    ),
})  # fmt: skip
_COMMANDS_AFTER_A_MARK = {"submodule.*.update": "!", "remote.*.url": "ext::", "remote.*.pushurl": "ext::"}
_BOOLEANS = ("true", "yes", "on", "1", "false", "no", "off", "0")


class Setting(Struct, frozen=True):
    key: str  # as `git config --list` prints it
    value: str | None  # None for a key with no `=`, which means true
    file: str = ""  # empty for the environment
    conditions: tuple[str, ...] = ()  # of the `includeIf`s that lead to the file

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def subsection(self) -> str:
        return self.key.partition(".")[2].rpartition(".")[0]

    @property
    def generic_key(self) -> str:
        """With a star for the subsection, as in `filter.*.clean`."""
        return f"{self.section}.*.{self.key.rpartition('.')[2]}" if self.key.count(".") > 1 else self.key


def is_true(value: str | None) -> bool:
    return value is None or value.lower() not in ("", "false", "no", "off", "0")


def command_of(setting: Setting) -> str | None:
    """What git would run for this setting, if it is of that kind."""
    value, key = setting.value or "", setting.generic_key
    if key in _COMMANDS or setting.section == "pager":
        return None if value.lower() in _BOOLEANS else value.removeprefix(":(optional)").removeprefix("!")
    if setting.section == "alias" and not value.startswith("!"):
        # Such as `rebase --exec ./check`, or `bisect run ./check`.
        return f"git {value}" if "/" in value else None
    mark = "!" if setting.section == "alias" else _COMMANDS_AFTER_A_MARK.get(key)
    return value.removeprefix(mark) if mark and value.startswith(mark) else None


def config_text(pairs: Iterable[tuple[str, str | None]]) -> str:
    """A file in which git reads exactly these keys and values."""
    lines = []
    for header, group in itertools.groupby(pairs, lambda pair: _header(pair[0])):
        lines.append(header)
        for key, value in group:
            name = key.rpartition(".")[2]
            lines.append(f"\t{name}" if value is None else f"\t{name} = {_quoted(value)}")
    return "".join(line + "\n" for line in lines)


def _header(key: str) -> str:
    section, dot, subsection = key.rpartition(".")[0].partition(".")
    return f"[{section} {_quoted(subsection)}]" if dot else f"[{section}]"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def failing_command(setting: Setting, why: str) -> str:
    """A value for the setting that runs nothing, but says why. It takes any arguments."""
    message = shell_quoted(f"agent-run: the git setting {setting.key} {why}")
    if setting.section in ("filter", "merge"):  # git fills in placeholders such as %f
        message = message.replace("%", "%%")
    command = f"""sh -c 'echo "$0" >&2; exit 1' {message}"""
    return f"!{command}" if setting.section == "alias" else command


def shell_quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


class Borrowed(Struct, frozen=True):
    """A directory of objects that an `alternates` file names, as in a clone made with `--shared`."""

    named_in: str
    directory: str
    links: tuple[Link, ...]
    doubt: str = ""  # why it is not opened to the run


class CallersGit(Struct, frozen=True, kw_only=True):
    """What git in a run needs from the host, so that it behaves as the caller's does."""

    settings: tuple[Setting, ...] = ()  # those that are carried
    copies: dict[str, str] = {}  # the text of each file that they name
    hooks: tuple[str, ...] = ()  # what to show of the hooks that they name
    programs: dict[str, tuple[str, ...]] = {}  # by command, the files that it runs
    borrowed: tuple[Borrowed, ...] = ()
    local_paths: dict[str, str] = {}  # that the workspace's own configuration names, with the key
    remote_urls: tuple[str, ...] = ()  # of the workspace's repository and its submodules
    stand_ins: dict[str, str] = {}  # by path, what the run reads in place of a hidden file that git tracks
    hidden_folders: tuple[str, ...] = ()  # in which git may track files
    system_secrets: tuple[str, ...] = ()  # the system's configuration, if it holds a credential
    skips_system: bool = False  # git is not to read the system's configuration itself
    notes: tuple[str, ...] = ()
