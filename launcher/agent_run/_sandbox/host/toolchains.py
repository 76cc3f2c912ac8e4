"""Finds the interpreters and tools that a command may need outside the system directories.

PATH often leads through a workspace, where an agent can plant links and pyvenv.cfg files. Whatever is
reached that way is shown only if it is recognisably a Python installation.
"""

import os
from collections.abc import Mapping, Sequence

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
        self, policy: Policy, environment: Mapping[str, str], homes: Sequence[str], known: PlatformPaths
    ) -> None:
        self.trees: list[str] = []
        self.links: list[Link] = []
        self._too_wide = [*homes, *known_paths.SCRATCH, "/dev", "/run", "/sys", "/proc"]
        self._too_wide += known.never_toolchains
        self._too_wide += [paths.join(home, name) for home in homes for name in known.private_in_home]
        self._further_parts = _FURTHER_PARTS + known.python_parts
        self._untrusted = [tree for tree in policy.readable if not any(paths.within(h, tree) for h in homes)]
        self._seen: set[str] = set()
        self._pythons: set[str] = set()
        self._homes, self._system = homes, tuple(f"{tree}/" for tree in known.system_trees)
        self._secrets = [paths.join(home, name) for home in homes for name in known.home_secrets]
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
        return any(paths.within_any(link.path, self._untrusted) for link in links)

    def _add(self, path: str, *, is_recognised: bool = False) -> None:
        if not os.access(path, os.F_OK):
            return
        real, links = trace(path)
        was_steered = self._is_steered(links)
        is_too_wide = any(paths.within(wide, real) for wide in self._too_wide)
        if is_too_wide or paths.within_any(real, ("/proc", "/sys")) or (was_steered and not is_recognised):
            return
        self.links += links
        if not paths.within_any(real, self.trees):
            self.trees.append(real)

    def _add_installation(self, prefix: str) -> None:
        """A virtual environment or a Python, with the Python that it is built on."""
        if prefix in self._seen or prefix in _SYSTEM_PREFIXES:
            return
        self._seen.add(prefix)
        config = read_text(f"{prefix}/pyvenv.cfg")
        if not config and not _is_python(prefix):
            return
        real, links = trace(prefix)
        if any(paths.within(wide, real) for wide in self._too_wide) or real.endswith("/.local"):
            return
        self._pythons.add(real)
        self.links += links
        was_steered = self._is_steered(links)
        for part in (*_ENVIRONMENT_PARTS, *(() if config and was_steered else self._further_parts)):
            # A part that is a link could lead anywhere, so it is shown as the link that it is.
            path = paths.join(real, part)
            if os.path.islink(path):
                self.links.append(Link(path, os.readlink(path)))
            else:
                self._add(path, is_recognised=True)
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
                self._add_program(program)
                real, links = trace(program)
                if not self._is_agents_own(real, links):
                    self._add_programs_named_in(real)
                return

    def _is_agents_own(self, real: str, links: Sequence[Link]) -> bool:
        """Whether an agent may have written this file, or chosen the way to it."""
        return self._is_steered(links) or paths.within_any(real, self._untrusted)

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
            elif not has_known_scripts and entry.path not in self._untrusted:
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
        for program in installations.programs_named_in(text, paths.parent(script)):
            if not self._is_system(program):
                self._add_program(program)
                # A virtual environment's interpreter is a link that leads out of it.
                if not self._is_steered(trace(program)[1]):
                    self._add_installation(paths.parent(trace(paths.parent(program))[0]))

    def _add_marked_parts(self, prefix: str) -> None:
        """What an unpacked JDK, Go, Node or the like needs beside its bin directory."""
        if prefix in _SYSTEM_PREFIXES or prefix.endswith("/.local") or self._is_shown(prefix):
            return
        if any(paths.within(wide, prefix) for wide in self._too_wide):
            return
        for marker, parts in installations.PARTS_BY_MARKER.items():
            for part in parts if os.access(f"{prefix}/{marker}", os.F_OK) else ():
                self._add(f"{prefix}/{part}")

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
