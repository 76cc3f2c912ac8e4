"""Names under which tools keep what they can fetch or build again, or what nobody would miss."""

from agent_run._policy import paths

_NAMES = frozenset({
    "node_modules", "__pycache__", "nltk_data", "scikit_learn_data", "Library", "tmp", "temp",
    ".cache", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".eslintcache", ".DS_Store",
})  # fmt: skip
# From the home directory.
_IN_HOME = (
    "go/pkg", "go/bin", ".npm", ".node-gyp", ".yarn", ".pnpm-store", ".pnpm-state", ".bun/install", ".deno",
    ".cargo/registry", ".cargo/git", ".rustup/downloads", ".m2/repository", ".m2/wrapper", ".gradle", ".ivy2",
    ".sbt", ".java", ".kotlin", ".android", ".nuget", ".dotnet", ".templateengine", ".aspnet", ".gem/specs",
    ".conda", ".ipython", ".keras", ".matplotlib", ".triton", ".nv", ".pki", ".dbus", ".parallel", ".hex",
    ".cpan", ".cpanm", ".stack", ".cabal/packages", ".julia/compiled", ".cmake", ".swiftpm", ".dart-tool",
    ".lesshst", ".viminfo", ".wget-hsts", ".rnd", ".zcompdump", ".sudo_as_admin_successful", ".Xauthority",
    ".config/configstore", ".config/matplotlib", ".config/procps", ".config/pulse", ".local/state",
    ".local/share/virtualenv", ".local/share/pnpm/store", ".local/share/NuGet", ".local/share/nano",
    ".local/share/jupyter/runtime", ".local/share/recently-used.xbel", ".ssh/known_hosts",
)  # fmt: skip
# Among a tool's own dot files. Elsewhere these are words that a person's work may have in its name.
_WORDS = ("cache", "history", "telemetry", "tmp")
_ENDINGS = (".lock", ".log", ".pid", ".swp", "logs")


def is_cache(path: str, home: str) -> bool:
    """Whether the path's own name says so. Those of the folders above it are not looked at."""
    name = paths.basename(path)
    if name in _NAMES or name.endswith((".pyc", ".tmp")):
        return True
    inside = paths.relative(path, home) if paths.within(path, home) else ""
    if inside in _IN_HOME:
        return True
    name = name.lower()
    return inside.startswith(".") and (name.endswith(_ENDINGS) or any(word in name for word in _WORDS))
