"""Finds the interpreters and tools that a command may need outside the system directories.

PATH often leads through a workspace, this run's or an earlier one's, where an agent can plant links, scripts
and pyvenv.cfg files. Whatever is reached that way is shown only if it is recognisably a Python installation.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence

from agent_run._policy import installations, known_paths, paths
from agent_run._policy.known_paths import PlatformPaths
from agent_run._policy.policy import Link, Policy
from agent_run._sandbox.host.files import entries, read_bytes, read_text, trace

_ENVIRONMENT_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")
_FURTHER_PARTS = ("libexec", "include", "share", "ssl")
_ROOT_VARIABLES = (
    "PYENV_ROOT", "NVM_DIR", "VOLTA_HOME", "RUSTUP_HOME", "GOROOT", "JAVA_HOME",
    "LOCPATH", "TZDIR", "TERMINFO", "TERMINFO_DIRS",
)  # fmt: skip
# The one system directory where people put links to programs that they have installed elsewhere.
_LOCAL_PROGRAMS = "/usr/local/bin"
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_MAX_SCRIPT_BYTES = 16 << 10


class Toolchains:
    def __init__(
        self,
        policy: Policy,
        environment: Mapping[str, str],
        homes: Sequence[str],
        known: PlatformPaths,
        state_directories: Sequence[str] = (),
        by_a_run: Callable[[str], bool | None] | None = None,
    ) -> None:
        """`by_a_run` tells whether an earlier run could write a path when that last changed."""
        self.trees: list[str] = []
        self.links: list[Link] = []
        self._too_wide = [*homes, *known_paths.SCRATCH, "/dev", "/run", "/sys", "/proc"]
        self._too_wide += known.never_toolchains
        self._too_wide += [paths.join(home, name) for home in homes for name in known.private_in_home]
        self._further_parts = _FURTHER_PARTS + known.python_parts
        self._untrusted = [tree for tree in policy.readable if not any(paths.within(h, tree) for h in homes)]
        self._untrusted += [trace(path)[0] for path in state_directories]  # the kept homes lie there
        self._by_a_run = functools.cache(by_a_run or (lambda _: False))
        self._seen: set[str] = set()
        self._pythons: set[str] = set()
        self._homes, self._system = homes, tuple(f"{tree}/" for tree in known.system_trees)
        self._secrets = [paths.join(home, name) for home in homes for name in known.home_secrets]
        self._usual_places = [paths.join(home, name) for home in homes for name in known.home_toolchains]
        for home in homes:
            present = {entry.name for entry in entries(home)}
            for name in known.home_toolchains:
                if name.partition("/")[0] in present:
                    self._add(paths.join(home, name))
        for name in _ROOT_VARIABLES:
            for path in environment.get(name, "").split(":"):
                if path.startswith("/"):
                    self._add(path)
        search_path = [path for path in environment.get("PATH", "").split(":") if path.startswith("/")]
        for directory in search_path:
            self._add(directory)
            self._add_installation(prefix := paths.parent(directory.rstrip("/")))
            self._add_marked_parts(prefix)
        for directory in dict.fromkeys(search_path):
            self._add_linked_programs(directory)
        self._add_installation(paths.join(policy.workspace, ".venv"))
        self._add_command(policy, search_path)
        if known.developer_directories:
            chosen = environment.get("DEVELOPER_DIR", "")
            self._add_developer_directory([chosen, *known.developer_directories])

    def _add_developer_directory(self, candidates: Sequence[str]) -> None:
        for path in candidates:
            if path.startswith("/") and os.path.isdir(path):
                self._add(path)
                # Xcode's tools load frameworks from elsewhere in its bundle.
                if (real := trace(path)[0]) in self.trees and real.endswith(".app/Contents/Developer"):
                    self._add(real.removesuffix("/Contents/Developer"))
                return

    def _is_steered(self, links: Sequence[Link]) -> bool:
        """Whether an agent may have made one of these links."""
        return any(self._may_be_planted(link.path) for link in links)

    def _may_be_planted(self, path: str) -> bool:
        if paths.within_any(path, self._untrusted):
            return True
        # Asking history takes time, and most links lie where only the user and their installers write.
        is_installed = self._is_system(path) or paths.within_any(path, self._usual_places)
        return not is_installed and paths.parent(path) not in self._homes and bool(self._by_a_run(path))

    def _add(self, path: str) -> None:
        if not os.access(path, os.F_OK):
            return
        real, links = trace(path)
        if self._is_too_wide(real) or paths.within_any(real, ("/proc", "/sys")) or self._is_steered(links):
            return
        self.links += links
        if not paths.within_any(real, self.trees):
            self.trees.append(real)

    def _is_too_wide(self, directory: str) -> bool:
        return any(paths.within(wide, directory) for wide in self._too_wide)

    def _add_part(self, path: str) -> None:
        """A part of an installation that is a link could lead anywhere, so only the link is shown."""
        real, links = trace(path)
        if links:
            self.links.append(links[0])
        else:
            self._add(real)

    def _add_installation(self, prefix: str) -> None:
        """A virtual environment or a Python, with the Python that it is built on."""
        if prefix in self._seen or prefix in _SYSTEM_PREFIXES:
            return
        self._seen.add(prefix)
        config = read_text(f"{prefix}/pyvenv.cfg")
        if not config and not _is_python(prefix):
            return
        real, links = trace(prefix)
        if self._is_too_wide(real) or real.endswith("/.local"):
            return
        self._pythons.add(real)
        self.links += links
        further_parts = () if config and self._is_steered(links) else self._further_parts
        for part in (*_ENVIRONMENT_PARTS, *further_parts):
            self._add_part(paths.join(real, part))
        for name in ("python", "python3") if config else ():
            self._add_owner_of(f"{prefix}/bin/{name}")

    def _add_owner_of(self, program: str) -> None:
        real, links = trace(program)
        is_python = _is_python(prefix := paths.parent(paths.parent(real)))
        if is_python:
            self.links += links
        if is_python or not self._is_steered(links):
            self._add_installation(prefix)
        for line in read_text(f"{paths.parent(paths.parent(program))}/pyvenv.cfg").splitlines():
            key, _, value = line.partition("=")
            base = paths.parent(value.strip())
            if key.strip() == "home" and base.startswith("/") and _is_python(base):
                self._add_installation(base)

    def _add_command(self, policy: Policy, search_path: Sequence[str]) -> None:
        word = policy.command[0]
        directories = [policy.cwd] if "/" in word else search_path
        for program in (os.path.join(directory, word) for directory in directories):
            if os.path.isfile(program):
                if os.access(program, os.X_OK):
                    self._add(program)
                self._add_installation(paths.parent(trace(paths.parent(program))[0]))
                self._add_owner_of(program)
                # Whoever holds a token may name any path, and must not open another project by that.
                if not (policy.ceilings and "/" in word):
                    self._add_program(program)
                    self._add_programs_named_in(program)
                return

    def _is_agents_own(self, real: str, links: Sequence[Link]) -> bool:
        """Whether this lies among the run's own files, or an agent may have chosen the way to it."""
        return paths.within_any(real, self._untrusted) or self._is_steered(links)

    def _is_system(self, path: str) -> bool:
        return f"{path}/".startswith(self._system)

    def _is_shown(self, path: str) -> bool:
        return self._is_system(path) or paths.within_any(path, self.trees)

    def _add_linked_programs(self, directory: str) -> None:
        """Installers such as npm and pipx put only a link on PATH, and pnpm a small script."""
        is_system = self._is_system(directory)
        if is_system and directory != _LOCAL_PROGRAMS:
            return
        real, links = trace(directory)
        if self._is_agents_own(real, links):
            return
        # There can be hundreds of these, and they lead to what is shown already.
        has_known_scripts = is_system or paths.parent(real) in self._pythons or real.endswith("/shims")
        for entry in entries(real):
            if entry.is_symlink():
                if not self._is_shown(_first_step(entry)):
                    self._add_program(entry.path)
            elif not has_known_scripts:
                self._add_programs_named_in(entry.path)

    def _add_program(self, program: str) -> None:
        """A program, and the installation that it is part of."""
        real, links = trace(program)
        is_off_limits = self._is_agents_own(real, links) or paths.within_any(real, self._secrets)
        if is_off_limits or not os.path.isfile(real):
            return
        if tree := installations.package_tree(real, self._homes):
            self._add(tree)
        elif not os.access(real, os.X_OK):
            return
        prefix = paths.parent(paths.parent(real))
        self._add_installation(prefix)
        self._add_marked_parts(prefix)
        self._add(program)

    def _add_programs_named_in(self, script: str) -> None:
        text = os.fsdecode(read_bytes(script, _MAX_SCRIPT_BYTES)).replace("\0", "")
        if not text.startswith("#!"):
            return
        real, links = trace(script)
        named = installations.programs_named_in(text, paths.parent(real))
        programs = [program for program in named if not self._is_system(program)]
        if not programs or self._may_be_planted(real) or self._is_steered(links):
            return
        for program in programs:
            self._add_program(program)
            # A virtual environment's interpreter is a link that leads out of it.
            if not self._is_steered(trace(program)[1]):
                self._add_installation(paths.parent(trace(paths.parent(program))[0]))

    def _add_marked_parts(self, prefix: str) -> None:
        """What an unpacked JDK, Go, Node or the like needs beside its bin directory."""
        if prefix in _SYSTEM_PREFIXES or self._is_shown(prefix):
            return
        real, links = trace(prefix)
        if real.endswith("/.local") or self._is_too_wide(real) or self._is_agents_own(real, links):
            return
        for marker, parts in installations.PARTS_BY_MARKER.items():
            if os.access(f"{real}/{marker}", os.F_OK):
                self.links += links
                for part in parts:
                    self._add_part(f"{real}/{part}")

    def credentials(self) -> list[str]:
        """Files in the toolchains that may hold a registry's password."""
        roots = [*self.trees, *(f"{tree}/versions/node" for tree in self.trees if tree.endswith("nvm"))]
        roots += [entry.path for root in roots[len(self.trees) :] for entry in entries(root)]
        found = [f"{root}/{name}" for root in roots for name in known_paths.TOOLCHAIN_CREDENTIALS]
        return [path for path in found if os.access(path, os.F_OK) and os.path.isfile(path)]


def _first_step(link: os.DirEntry[str]) -> str:
    """Where a link points, which is quicker to tell than where it leads in the end."""
    try:
        return os.path.normpath(os.path.join(paths.parent(link.path), os.readlink(link)))
    except OSError:  # it has just been removed
        return link.path


def _is_python(prefix: str) -> bool:
    libraries = (entry for entry in entries(f"{prefix}/lib") if entry.name.startswith(("python3", "pypy3")))
    return any(os.access(f"{library.path}/os.py", os.F_OK) for library in libraries)
