"""Which paths are system, toolchain, secret or run by the host. docs/sandbox.md lists them for users."""

from msgspec import Struct


class PlatformPaths(Struct, frozen=True, kw_only=True):
    """The lists that differ between Linux and macOS."""

    system_trees: tuple[str, ...]
    system_secrets: tuple[str, ...]
    etc: str
    scratch: tuple[str, ...]
    devices: tuple[str, ...]
    home_toolchains: tuple[str, ...]
    home_secrets: tuple[str, ...]
    home_protected: tuple[str, ...]
    are_real: bool = False  # the system trees have no links on their way, so they need no looking up
    private_in_home: tuple[str, ...] = ()  # hidden like the dot files
    never_toolchains: tuple[str, ...] = ()
    python_parts: tuple[str, ...] = ()
    developer_directories: tuple[str, ...] = ()


# The last is often a link into one of the others, where its file is replaced when the network changes.
RESOLVER = ("/run/systemd/resolve", "/run/resolvconf", "/etc/resolv.conf")
# The run gets its own, even where the workspace is the root directory.
PRIVATE_TOP_DIRECTORIES = ("proc", "sys", "dev", "run", "tmp")
SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")
DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}
# Readable by uid 0 without any capability, and about the host rather than the run.
ROOT_ONLY_PROC = (
    "kcore", "keys", "kmsg", "kpagecgroup", "kpagecount", "kpageflags", "pagetypeinfo", "slabinfo",
    "timer_list", "vmallocinfo",
)  # fmt: skip

HOME_TOOLCHAINS = (
    ".pyenv", ".python-version", ".local/bin", ".local/lib", ".local/share/uv/python",
    ".local/share/uv/tools", ".local/share/pipx/venvs", ".local/pipx/venvs",
    ".nvm", ".volta", ".local/share/fnm", ".bun/bin", ".deno/bin",
    ".rustup", ".cargo/bin", ".cargo/env", "go/bin", ".rbenv", ".sdkman/candidates",
    ".asdf", ".tool-versions", ".local/share/mise/installs", ".local/share/mise/shims",
    ".terminfo",
)  # fmt: skip
TOOLCHAIN_CREDENTIALS = (
    "pip.conf", ".npmrc", "etc/npmrc", ".condarc", ".netrc", ".env", "credentials", "credentials.toml",
)  # fmt: skip

# A home directory is private, so these matter only when a grant opens a directory above them.
HOME_SECRETS = (
    ".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".netrc", ".npmrc", ".pypirc", ".pgpass",
    ".git-credentials", ".password-store", ".vault-token", ".cargo/credentials", ".cargo/credentials.toml",
    ".m2/settings.xml", ".gradle/gradle.properties", ".gem/credentials", ".terraform.d/credentials.tfrc.json",
    ".config/gh", ".config/gcloud", ".config/git/credentials", ".config/op", ".config/rclone", ".config/pip",
    ".config/google-chrome", ".config/chromium", ".mozilla", ".local/share/keyrings",
    ".local/share/uv/credentials", ".cache/huggingface/token", ".claude/.credentials.json",
    ".codex/auth.json", ".gemini/oauth_creds.json", ".local/share/opencode/auth.json",
    ".aider/oauth-keys.env",
)  # fmt: skip
HOME_PROTECTED = (
    ".config/autostart", ".config/systemd", ".config/environment.d", ".config/git", ".config/fish",
    ".local/bin", ".local/share/applications", ".local/share/systemd", ".cargo/bin", ".cargo/config.toml",
)  # fmt: skip

LINUX = PlatformPaths(
    system_trees=(
        "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt",
        "/nix/store", "/gnu/store", "/snap", "/home/linuxbrew/.linuxbrew",
        "/var/cache/fontconfig", "/var/lib/ca-certificates", "/var/lib/dpkg",
        "/var/lib/gems", "/var/lib/ghc", "/var/lib/texmf", "/var/lib/aspell", "/var/lib/dictionaries-common",
        "/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage",
    ),
    system_secrets=("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssl/private"),
    etc="/etc",
    scratch=SCRATCH,
    devices=("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"),
    home_toolchains=HOME_TOOLCHAINS,
    home_secrets=HOME_SECRETS,
    home_protected=HOME_PROTECTED,
)  # fmt: skip

# The workspace is searched for these names, and for those in secret_names.py.
PROTECTED_NAMES = frozenset({
    ".envrc", ".vscode", ".idea", ".zed", ".devcontainer", ".claude", ".codex", ".cursor", ".gemini",
    ".mcp.json", ".aider.conf.yml", ".husky", ".pre-commit-config.yaml", "sitecustomize.py",
    "usercustomize.py", ".opencode", "opencode.json", "opencode.jsonc",
})  # fmt: skip
PROTECTED_IN_GIT = ("hooks", "config", "config.worktree", "commondir", "modules")
PROTECTED_IN_WORKTREE_ADMIN = ("commondir", "gitdir", "config.worktree")
