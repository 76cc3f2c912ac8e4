"""Which of the caller's environment variables a run gets."""

import math
from collections.abc import Mapping

from agent_run._policy.policy import Limits, Policy

# Exact names only: prefixes such as PYENV_ or CARGO_ would let tokens through.
ALLOWED = frozenset({
    "PATH", "USER", "LOGNAME", "SHELL", "TZ", "LANG", "LANGUAGE", "CI", "EDITOR", "VISUAL", "PAGER",
    "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME",
    "LC_ADDRESS", "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_NAME", "LC_PAPER", "LC_TELEPHONE",
    "LOCPATH", "LOCALE_ARCHIVE", "TZDIR", "TERMINFO", "TERMINFO_DIRS",
    "TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES",
    "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "PYENV_VERSION", "NVM_DIR", "VOLTA_HOME",
    "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "GOROOT", "JAVA_HOME",
    "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "PYTHONUTF8",
    "GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
})  # fmt: skip
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_CREDENTIAL_WORDS = ("KEY", "TOKEN", "SECRET", "PASS", "CREDENTIAL", "COOKIE", "AUTHORIZATION")
DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_LEAST_HEAP_MEGABYTES = 32
_NODES_LARGEST_HEAP_MEGABYTES = 4096  # by default


def inherited_environment(policy: Policy, caller: Mapping[str, str]) -> dict[str, str]:
    """The allowlist, then the run's limits, then what `--env` adds."""
    environment = {"PATH": DEFAULT_PATH} | {name: caller[name] for name in caller if name in ALLOWED}
    environment |= sized_for(policy.limits)
    if policy.tty:
        environment = for_own_terminal(environment)
    if policy.has("network"):
        for name, value in caller.items():
            if name.lower() in _PROXY_SETTINGS and "@" not in value:  # user:password@ is a secret
                environment[name] = value
    for name, given in policy.env:
        if given is not None:
            environment[name] = given
        elif name in caller:
            environment[name] = caller[name]
    for name in policy.targets("secret"):
        environment.pop(name, None)  # each attempt gets a stand-in
    return environment


def for_own_terminal(inherited: Mapping[str, str]) -> dict[str, str]:
    """For a command whose terminal is not the caller's, who may have none."""
    environment = {name: value for name, value in inherited.items() if name not in ("COLUMNS", "LINES")}
    if environment.get("TERM", "dumb") in ("", "dumb"):
        environment["TERM"] = "xterm-256color"
    return environment


def sized_for(limits: Limits) -> dict[str, str]:
    """Runtimes size their heaps and thread pools by their cgroup's files, which no run may see."""
    variables, java = {}, []
    if limits.memory:
        # The rest is for the runtime itself. A smaller share would fail programs that fit in the limit.
        heap = max((limits.memory >> 20) * 3 // 4, _LEAST_HEAP_MEGABYTES)
        java.append(f"-XX:ErgoHeapSizeLimit={heap}m")
        if heap < _NODES_LARGEST_HEAP_MEGABYTES:
            variables["NODE_OPTIONS"] = f"--max-old-space-size={heap}"
    if limits.cpus:
        count = str(math.ceil(limits.cpus))
        java.append(f"-XX:ActiveProcessorCount={count}")
        variables |= dict.fromkeys(("GOMAXPROCS", "CARGO_BUILD_JOBS", "PYTHON_CPU_COUNT"), count)
    return variables | ({"JAVA_TOOL_OPTIONS": " ".join(java)} if java else {})


def home_for_java_tools(home: str) -> dict[str, str]:
    """For a run that shares the host's /etc/passwd. Java looks there for the home, and ignores $HOME."""
    variables = {"GRADLE_USER_HOME": f"{home}/.gradle"}
    if home.split() == [home]:  # Maven splits this into words, and takes no quotes
        variables["MAVEN_OPTS"] = f"-Duser.home={home}"
    return variables


def away_from_tmp(environment: Mapping[str, str]) -> dict[str, str]:
    """For a run that cannot use /tmp. These lead the programs that ignore $TMPDIR there too."""
    tmp = environment["TMPDIR"]
    variables = dict.fromkeys(("TMP", "TEMP", "TMUX_TMPDIR", "CLAUDE_CODE_TMPDIR"), tmp)
    variables["TMPPREFIX"] = f"{tmp}/zsh"  # for zsh's here-documents
    variables = {name: value for name, value in variables.items() if name not in environment}
    if '"' not in tmp:  # Java takes quotes here, but no escapes. Of two values, the later one counts
        option = (
            f"-Djava.io.tmpdir={tmp}"
            if tmp.split() == [tmp] and "'" not in tmp
            else f'-Djava.io.tmpdir="{tmp}"'
        )
        variables["JAVA_TOOL_OPTIONS"] = f"{option} {environment.get('JAVA_TOOL_OPTIONS', '')}".rstrip()
    return variables


def looks_like_a_credential(name: str, value: str) -> bool:
    """By a word in its name, or as a URL with a password in it."""
    has_word = any(word in name.upper() for word in _CREDENTIAL_WORDS)
    return has_word or name.upper().endswith(("_PAT", "_PWD", "_AUTH")) or "@" in value.partition("://")[2]


def credentials(policy: Policy, caller: Mapping[str, str]) -> dict[str, str]:
    """The values of the run's secrets, and of those `--env` variables that look like credentials."""
    given = {name: caller.get(name, "") if value is None else value for name, value in policy.env}
    found = {name: value for name, value in given.items() if value and looks_like_a_credential(name, value)}
    return found | {name: caller.get(name, "") for name in policy.targets("secret")}
