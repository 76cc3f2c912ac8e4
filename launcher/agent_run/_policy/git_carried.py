"""Which of the caller's git settings a run gets. docs/git-settings.md lists them for users.

The caller's configuration may hold credentials under any name. So a setting is carried only if we know its
section, or if its value is too plain to be one.
"""

import re

from msgspec.structs import replace

from agent_run._policy.git_settings import Setting, command_of, failing_command
from agent_run._policy.policy import Policy

_SECTIONS = frozenset({
    "add", "advice", "alias", "am", "apply", "attr", "author", "blame", "branch", "bundle", "checkout",
    "clean", "clone", "color", "column", "commit", "commitgraph", "committer", "completion", "core", "diff",
    "difftool", "feature", "fetch", "filter", "format", "fsck", "gc", "grep", "help", "hook", "i18n", "index",
    "init", "interactive", "lfs", "log", "lsrefs", "mailinfo", "mailmap", "merge", "mergetool", "notes",
    "pack", "pager", "pretty", "protocol", "pull", "push", "rebase", "receive", "remote", "remotes", "repack",
    "rerere", "revert", "safe", "sequence", "showbranch", "sparse", "splitindex", "ssh", "stash", "status",
    "submodule", "tag", "tar", "trailer", "transfer", "uploadpack", "url", "versionsort", "worktree",
    "absorb", "delta", "diff-so-fancy", "gitflow", "tig",  # of popular additions to git
})  # fmt: skip
_KEYS = frozenset(
    {
        "user.name",
        "user.email",
        "gpg.format",
        "gpg.mintrustlevel",
        "gpg.*.allowedsignersfile",
        "gpg.*.revocationfile",
    }
)
_IN_HTTP = frozenset({"sslcainfo", "sslbackend", "sslversion", "version", "useragent", "followredirects"})
# They need the host's keys, daemons or own files. The settings of included files are carried one by one.
_NEVER_SECTIONS = frozenset(
    {"credential", "include", "includeif", "maintenance", "sendemail", "imap", "trace2"}
)
_NEVER_KEYS = frozenset({"core.askpass", "core.fsmonitor", "core.gitproxy", "lfs.storage"})
SIGNING = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign")
# Without one of these git does well enough, and changes no content.
_OPTIONAL_PROGRAMS = (
    "core.pager",
    "core.editor",
    "sequence.editor",
    "interactive.difffilter",
    "core.sshcommand",
)

_CREDENTIAL = (
    r"(?i:https?://[^/\s]+@|://[^/\s:]*:[^/\s]*@|\bsshpass\b|\s(-u|--user)[ =]?\S+:\S"
    r"|(token|(?<!git[ -])secret|passw(or)?d|passphrase|[_-]pass|[_-]key|apikey|authorization|bearer|cookie)"
    r"""['"]?[-_=:\s]++['"]?(?!file|stdin|command)[^$~\s'"](?<!\s-.))"""
    r"|\b(gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|AKIA)[\w-]{8}"
    r"|(?<![A-Za-z0-9])(?<!/nix/store/)(?<!/gnu/store/)(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{24}"
)
_HTTP_USER = r"(?i)^(https?://)[^/]*@"


def is_optional_program(setting: Setting) -> bool:
    return setting.key in _OPTIONAL_PROGRAMS or setting.section == "pager"


def carried(setting: Setting, policy: Policy) -> Setting | None:
    """The setting as the run gets it, if it does."""
    if setting.key in ("user.name", "user.email"):
        return setting
    if not _is_wanted(setting, policy):
        return None
    if setting.section == "url":
        base = re.sub(_HTTP_USER, r"\1", setting.subsection)
        setting = replace(setting, key=f"url.{base}.{setting.key.rpartition('.')[2]}")
    if may_hold_a_credential(setting.subsection):
        return None
    if not may_hold_a_credential(setting.value or "") or setting.generic_key in NAMES_A_PATH:
        return setting
    if is_optional_program(setting) or not (setting.section == "alias" or command_of(setting)):
        return None
    why = "seems to hold a credential, so the run did not get it. Move the credential out of the setting"
    return replace(setting, value=failing_command(setting, why))


# The run gets a copy of the file that each of these names.
NAMES_A_FILE = frozenset({
    "core.excludesfile", "core.attributesfile", "commit.template", "blame.ignorerevsfile", "mailmap.file",
    "diff.orderfile", "format.signaturefile", "fsck.skiplist", "fetch.*.skiplist", "gpg.*.allowedsignersfile",
    "gpg.*.revocationfile", "http.sslcainfo", "http.*.sslcainfo",
})  # fmt: skip
NAMES_HOOKS = frozenset({"core.hookspath", "init.templatedir"})
NAMES_A_PATH = NAMES_A_FILE | NAMES_HOOKS | {"safe.directory"}


def may_hold_a_credential(text: str) -> bool:
    return len(text) > 7 and re.search(_CREDENTIAL, text[:20_000]) is not None


def is_a_credential(setting: Setting) -> bool:
    if setting.generic_key in NAMES_A_PATH or _is_plain(setting.value, most_digits=1):
        return may_hold_a_credential(setting.subsection)
    name = setting.key.rpartition(".")[2]
    texts = (setting.subsection, setting.value or "")
    return name.endswith(("header", "token", "pass", "password")) or any(map(may_hold_a_credential, texts))


def _is_wanted(setting: Setting, policy: Policy) -> bool:
    section, name = setting.section, setting.key.rpartition(".")[2]
    if "." not in setting.key or "\n" in setting.key:
        return False
    if section in _NEVER_SECTIONS or setting.key in _NEVER_KEYS or setting.key in SIGNING:
        return False
    if name == "proxy":  # otherwise the run's own proxy is the only way out
        return policy.has("network") and "@" not in (setting.value or "")
    if section == "url":
        return not _turns_https_into_ssh(setting) or "SSH_AUTH_SOCK" in dict(policy.env)
    if re.search("token|secret|pass(w|$)|key$|cookie|header$", name) and section not in (
        "alias",
        "color",
        "trailer",
    ):
        return _is_plain(setting.value, most_digits=1)
    is_known = (
        section in _SECTIONS or setting.generic_key in _KEYS or (section == "http" and name in _IN_HTTP)
    )
    return is_known or _is_plain(setting.value, most_digits=10 if section == "http" else 3)


def _is_plain(value: str | None, most_digits: int) -> bool:
    if value is None or value.lower() in ("true", "false", "yes", "no", "on", "off"):
        return True
    number = value.rstrip("kmgKMG")
    return number.isdecimal() and len(number) <= most_digits


def _turns_https_into_ssh(setting: Setting) -> bool:
    """The run has no ssh key, while the address as it was typed can work."""
    base = setting.subsection
    is_ssh = base.startswith(("ssh://", "git+ssh://")) or (
        "://" not in base and ":" in base.partition("/")[0]
    )
    return is_ssh and (setting.value or "").startswith(("https://", "http://"))
