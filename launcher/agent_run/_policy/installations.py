"""How installers lay programs out: which directories a program needs beside its own file."""

from collections.abc import Sequence

from agent_run._policy import paths

_SUPPORT = ("bin", "lib", "lib64", "libexec", "include", "share")
# A path that marks a directory as an installation, and the parts of it that its programs need.
# Configuration is left out where it may hold a registry's password, as Maven's settings.xml does.
PARTS_BY_MARKER = {
    "src/runtime/proc.go": ("",),  # Go
    "lib/jvm.cfg": ("",),  # a JDK
    "jre/lib/rt.jar": ("",),  # JDK 8
    "bin/m2.conf": ("bin", "boot", "lib", "conf/logging"),  # Maven
    "bin/gradle": ("bin", "lib"),
    "include/node": ("bin", "include", "lib/node_modules"),
    "conda-meta": (*_SUPPORT, "ssl"),
    "lib/rustlib": _SUPPORT,
    "lib/gcc": _SUPPORT,
    "lib/clang": _SUPPORT,
    "bin/pg_ctl": _SUPPORT,
    "bin/ctest": _SUPPORT,  # CMake
    "lib/ruby": _SUPPORT,
}


def package_tree(program: str, homes: Sequence[str]) -> str | None:
    """The directory that holds a program with all that it loads, where its real path shows that.

    Node finds a dependency, such as the package with this platform's binary, in any node_modules above.
    """
    names = program.split("/")
    is_in_dot_directory = any(program.startswith(f"{home}/.") for home in homes)
    for index in range(1, len(names) - 1):
        name, above = names[index], names[index - 1]
        is_shared_store = name == "links" and above[:1] == "v" and above[1:].isdigit()  # pnpm's
        is_one_version = above in ("versions", "releases") and name.lstrip("v")[:1].isdigit()
        if name in ("node_modules", ".pnpm") or is_shared_store or (is_one_version and is_in_dot_directory):
            return "/".join(names[: index + 1])
    return None


def programs_named_in(script: str, directory: str) -> list[str]:
    """What a script in that directory hands over to: its interpreter, and any program in a node_modules.

    pnpm installs such a script where npm would make a link, and so does Claude Code in ~/.claude/local.
    pip writes one, with the interpreter in quotes, when the interpreter's path is long or has a space in it.
    """
    first_line, _, body = script.partition("\n")
    if not first_line.startswith("#!"):
        return []
    named = first_line[2:].split()[:1]
    # pnpm's script has a line for each platform, and the one for this platform comes last.
    for line in reversed(body.splitlines() if _names_a_program(body) else ()):
        if line.lstrip(" \t'").startswith("exec") and _names_a_program(line):
            named += [_in_directory(word, directory) for word in _words(line) if _names_a_program(word)]
            break
    return [path for path in dict.fromkeys(named) if path.startswith("/")]


def _names_a_program(text: str) -> bool:
    return "/node_modules/" in text or "/bin/python" in text


def _words(line: str) -> list[str]:
    import shlex

    try:
        return shlex.split(line)
    except ValueError:  # a quote goes on in the next line
        return []


def _in_directory(word: str, directory: str) -> str:
    variable, _, rest = word.partition("/")
    return paths.join(directory, rest) if variable.startswith("$basedir") else word
