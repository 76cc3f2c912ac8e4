"""A tool works with no grant, wherever its installer put it, and nothing else comes with it."""

import json
import os

import pytest

from support.account import CODING, SECRET, succeeded

SAYS_WORKS = "#!/bin/sh\necho works\n"
# Like Codex: a small script, which starts the binary from a package for this platform.
LOADS_NATIVE = """#!/usr/bin/env node
console.log(String(require("child_process").execFileSync(require.resolve("tool-native/binary"))).trim());
"""
ABSENT = ("ENOENT", "EACCES")


def link(user, path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    user.own()


def package(user, directory):
    user.write(directory / "bin/tool.js", LOADS_NATIVE, 0o755)
    return directory / "bin/tool.js"


def native_package(user, directory):
    user.write(directory / "binary", SAYS_WORKS, 0o755)


def by_npm(user):
    sources, prefix = user.outside / "sources", user.home / "my tools"
    package(user, sources / "tool")
    native_package(user, sources / "native")
    native = {"name": "tool-native", "version": "1.0.0"}
    optional = {"tool-native": f"file:{sources}/tool-native-1.0.0.tgz"}
    tool = {"name": "tool", "version": "1.0.0", "bin": "bin/tool.js", "optionalDependencies": optional}
    user.write(sources / "native/package.json", json.dumps(native))
    user.write(sources / "tool/package.json", json.dumps(tool))
    user.write(user.home / ".npmrc", f"\ufeffprefix = ~/my tools\r\n//example.com/:_authToken={SECRET}\r\n")
    install = f"npm install --offline --global --prefix '{prefix}' tool-1.0.0.tgz"
    user.shell(f"cd {sources}; npm pack ./tool ./native; {install}; rm -r {sources}")
    return prefix / "bin", prefix / "etc/npmrc"


def by_nvm(user):
    for version in ("v9.0.0", "v22.1.0"):
        prefix = user.home / ".nvm/versions/node" / version
        package(user, prefix / "lib/node_modules/tool")
        link(user, prefix / "bin/tool", "../lib/node_modules/tool/bin/tool.js")
    native_package(user, prefix / "lib/node_modules/tool/node_modules/tool-native")  # only the newest works
    return prefix / "bin", prefix / "etc/npmrc"


def by_bun(user):
    modules = user.home / ".bun/install/global/node_modules"
    package(user, modules / "tool")
    native_package(user, modules / "tool-native")
    link(user, user.home / ".bun/bin/tool", "../install/global/node_modules/tool/bin/tool.js")
    return user.home / ".bun/bin", modules.parent / ".npmrc"


def by_pnpm(user):
    top = user.environment["PNPM_HOME"] = user.outside / "pnpm"
    store = top / "store/v11/links/@"
    package(user, store / "tool/1/a/node_modules/tool")
    native_package(user, native := store / "tool-native/1/b/node_modules/tool-native")
    link(user, store / "tool/1/a/node_modules/tool-native", native)
    link(user, top / "global/v11/c/node_modules/tool", store / "tool/1/a/node_modules/tool")
    shim = (
        '#!/bin/sh\nbasedir=${0%/*}\nexec node  "$basedir/../global/v11/c/node_modules/tool/bin/tool.js" "$@"'
    )
    user.write(top / "bin/tool", shim, 0o755)
    return top / "bin", top / "config/rc"


def python_tool(user, venv):
    user.shell(f"python -m venv --without-pip '{venv}'")
    (packages,) = venv.glob("lib/*/site-packages")
    user.write(packages / "tool.py", "print('works')")
    return user.write(venv / "bin/tool", f"#!{venv}/bin/python\nimport tool", 0o755)


def by_pipx(user):
    program = python_tool(user, user.outside / "pipx/venvs/tool")
    link(user, user.home / ".local/bin/tool", program)
    return user.home / ".local/bin", user.outside / "pipx/venvs/tool/pip.conf"


def as_a_copied_script(user):
    python_tool(user, venv := user.outside / "my tools/tool")
    script = f"#!/bin/sh\n'''exec' '{venv}/bin/python' \"$0\" \"$@\"\n' '''\nimport tool"
    user.write(user.home / "bin/tool", script, 0o755)
    return user.home / "bin", venv / "uv-receipt.toml"


def like_claude_code(user):
    program = user.write(user.home / ".local/share/claude/versions/2.1.0", SAYS_WORKS, 0o755)
    link(user, user.home / ".local/bin/tool", program)
    return user.home / ".local/bin", user.home / ".claude/.credentials.json"


def like_older_claude_code(user):
    local = user.home / ".claude/local"
    package(user, local / "node_modules/tool")
    native_package(user, local / "node_modules/tool-native")
    link(user, local / "node_modules/.bin/tool", "../tool/bin/tool.js")
    user.write(local / "tool", f'#!/bin/sh\nexec "{local}/node_modules/.bin/tool" "$@"', 0o755)
    return local, user.home / ".claude/history.jsonl"


def like_codex(user):
    top = user.home / ".codex/packages/standalone"
    release = top / "releases/0.177.3-x86_64"
    user.write(release / "helpers/rg", SAYS_WORKS, 0o755)
    user.write(release / "bin/tool", '#!/bin/sh\n"$(dirname "$(realpath "$0")")/../helpers/rg"', 0o755)
    link(user, top / "current", release)
    link(user, user.home / ".local/bin/tool", top / "current/bin/tool")
    return user.home / ".local/bin", user.home / ".codex/auth.json"


def like_opencode(user):
    user.write(user.home / ".opencode/bin/tool", SAYS_WORKS, 0o755)
    return user.home / ".opencode/bin", user.home / ".opencode/auth.json"


INSTALLERS = (
    by_npm, by_nvm, by_bun, by_pnpm, by_pipx, as_a_copied_script, like_claude_code, like_older_claude_code,
    like_codex, like_opencode,
)  # fmt: skip


# Both backends are shown the same paths. Under landlock they get one tool of each kind: script, link, binary.
ON_LANDLOCK = [
    pytest.param(one, "landlock", marks=pytest.mark.thorough) for one in (by_pnpm, by_pipx, like_codex)
]


@pytest.mark.parametrize(
    ("install", "isolation"), [*((one, "namespaces") for one in INSTALLERS), *ON_LANDLOCK]
)
def test_a_tool_works_and_its_neighbours_stay_hidden(user, needs, install, isolation):
    needs("npm")
    backend = ("--isolation", isolation)
    directory, private = install(user)
    user.write(private, SECRET)
    on_path = {"PATH": f"{user.environment['PATH']}:{directory}"}
    assert succeeded(user.run(*backend, *CODING, "tool", env=on_path)) == "works\n"

    # An entrypoint need not be on PATH.
    assert user.run(*backend, *CODING, "tool").returncode == 127
    assert succeeded(user.run(*backend, *CODING, "--entrypoint", "tool")) == "works\n"

    # The tool that the agent starts is found too, and then the private file is tried.
    done = user.run_shell(f"tool; cat '{private}'", *backend, env=on_path)
    assert (done.returncode, done.stdout) == (1, "works\n"), done.stderr


@pytest.mark.parametrize(
    "prefix", [".local/share/mise/installs/node/22.1.0", ".asdf/installs/nodejs/22.1.0", "n"]
)
def test_an_entrypoint_is_found_under_each_manager_of_node(user, prefix):
    program = user.write(user.home / prefix / "lib/node_modules/tool/tool", SAYS_WORKS, 0o755)
    link(user, user.home / prefix / "bin/tool", program)
    assert succeeded(user.run("--entrypoint", "tool")) == "works\n"


def test_an_entrypoint_works_with_a_kept_home(user, backend):
    like_claude_code(user)
    assert succeeded(user.run(*backend, "--home", "project", "--entrypoint", "tool")) == "works\n"


def test_an_unpacked_toolchain_brings_its_libraries_and_not_its_settings(user, backend):
    maven = user.home / "apache-maven"
    user.write(maven / "bin/m2.conf")
    user.write(maven / "lib/part", "works\n")
    user.write(maven / "conf/settings.xml", SECRET)
    user.environment["PATH"] += f":{maven}/bin"
    done = user.run(*backend, "cat", maven / "lib/part", maven / "conf/settings.xml")
    assert (done.returncode, done.stdout) == (1, "works\n")


def test_a_project_whose_bin_is_on_the_path_is_not_taken_for_a_toolchain(user, backend):
    other = user.home / "other"
    sources = [user.write(other / name, SECRET) for name in ("pkg/tool/main.go", "lib/app.rb")]
    user.write(other / "bin/own-console", SAYS_WORKS, 0o755)
    user.environment["PATH"] += f":{other}/bin"
    done = user.run_shell(f"own-console; cat {sources[0]} {sources[1]}", *backend)
    assert (done.returncode, done.stdout) == (1, "works\n")


@pytest.mark.parametrize("kind", ["link", "linked directory", "script", "link onward"])
def test_what_an_agent_plants_leads_nowhere(user, backend, kind):
    """The same link, made by the user outside the workspace, shows the package."""
    modules = user.outside / "private/node_modules"
    program = user.write(modules / "tool/tool", f'#!/bin/sh\nexec cat "{modules}/notes"', 0o755)
    user.write(modules / "notes", SECRET)
    planted, own = user.workspace / "bin", user.home / "bin"
    if kind == "link":
        link(user, planted / "tool", program)
    elif kind == "linked directory":
        link(user, user.outside / "links/tool", program)
        link(user, planted, user.outside / "links")
    elif kind == "script":
        user.write(planted / "tool", f'#!/bin/sh\nexec "{program}"', 0o755)
    else:
        link(user, user.workspace / "step", program)
        link(user, own / "tool", user.workspace / "step")
    user.environment["PATH"] += f":{own}:{planted}"
    assert SECRET not in user.run(*backend, *CODING, "tool").stdout
    assert user.errno_of(f"open('{modules}/notes')", *backend) in ABSENT

    link(user, own / "control", program)
    assert succeeded(user.run(*backend, "control")) == SECRET


@pytest.fixture
def private_package(user):
    """Another project's package. Its program prints the notes beside it."""
    modules = user.outside / "private/node_modules"
    user.write(modules / "notes", SECRET)
    return user.write(modules / "tool", f'#!/bin/sh\nexec cat "{modules}/notes"', 0o755)


def plant(program):
    """A script that leaves every kind of way to that program in the current directory."""
    return f"""
        mkdir -p bin lib/gcc; ln -s {program.parent} share; ln -s {program.parent} linked
        ln -s {program} bin/link; printf '#!/bin/sh\\nexec {program}' >bin/script; chmod +x bin/script
    """


@pytest.mark.parametrize("place", ["another workspace", "a kept home"])
def test_what_an_earlier_run_planted_leads_nowhere(user, backend, private_package, place):
    earlier = user.write(user.home / "earlier/file").parent
    options, enter = (("--home", "kept"), "cd") if place == "a kept home" else ((), ":")
    script = f"{enter}; {plant(private_package)} pwd"
    planted = succeeded(user.run_shell(script, *backend, *options, cwd=earlier)).strip()
    options += ("--env", f"PATH={planted}/bin:{planted}/linked:/usr/bin:/bin")
    done = user.run(*backend, *CODING, *options, f"{planted}/bin/script")
    assert done.returncode in (126, 127) and f"{private_package}: " in done.stderr, done


def test_a_toolchains_part_that_is_a_link_opens_nothing(user, private_package):
    """History cannot tell of a link that an agent committed, and that the user then checked out."""
    user.shell(f"mkdir ../other; cd ../other; {plant(private_package)} rm bin/*")
    user.environment["PATH"] += f":{user.home}/other/bin"
    done = user.run("ls", "-d", user.home / "other/lib/gcc", private_package)
    assert done.stdout == f"{user.home}/other/lib/gcc\n"


def test_the_command_of_a_tokens_holder_opens_no_other_project(user, private_package):
    assert succeeded(user.run(private_package)) == SECRET
    token = user.write(user.outside / "token", succeeded(user.ctl("token", "mint")))
    done = user.run("--token", token, private_package)
    assert (done.returncode, done.stdout) == (1, "") and "notes: No such file" in done.stderr


def test_a_link_on_the_path_opens_no_document_and_no_credential(user, backend):
    document = user.write(user.home / "documents/plan", SECRET)
    key = user.write(user.home / ".ssh/key", SECRET, 0o700)
    for target in (document, document.parent, key):
        link(user, user.home / "bin" / target.name, target)
    user.environment["PATH"] += os.pathsep + str(user.home / "bin")
    for target in (document, key):
        assert user.errno_of(f"open('{target}')", *backend) in ABSENT
