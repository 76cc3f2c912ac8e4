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


def link(account, path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    account.own()


def package(account, directory):
    account.write(directory / "bin/tool.js", LOADS_NATIVE, 0o755)
    return directory / "bin/tool.js"


def native_package(account, directory):
    account.write(directory / "binary", SAYS_WORKS, 0o755)


def by_npm(account):
    sources, prefix = account.outside / "sources", account.home / "my tools"
    package(account, sources / "tool")
    native_package(account, sources / "native")
    native = {"name": "tool-native", "version": "1.0.0"}
    optional = {"tool-native": f"file:{sources}/tool-native-1.0.0.tgz"}
    tool = {"name": "tool", "version": "1.0.0", "bin": "bin/tool.js", "optionalDependencies": optional}
    account.write(sources / "native/package.json", json.dumps(native))
    account.write(sources / "tool/package.json", json.dumps(tool))
    account.write(
        account.home / ".npmrc", f"\ufeffprefix = ~/my tools\r\n//example.com/:_authToken={SECRET}\r\n"
    )
    install = f"npm install --offline --global --prefix '{prefix}' tool-1.0.0.tgz"
    account.shell(f"cd {sources}; npm pack ./tool ./native; {install}; rm -r {sources}")
    return prefix / "bin", prefix / "etc/npmrc"


def by_nvm(account):
    for version in ("v9.0.0", "v22.1.0"):
        prefix = account.home / ".nvm/versions/node" / version
        package(account, prefix / "lib/node_modules/tool")
        link(account, prefix / "bin/tool", "../lib/node_modules/tool/bin/tool.js")
    native_package(
        account, prefix / "lib/node_modules/tool/node_modules/tool-native"
    )  # only the newest works
    return prefix / "bin", prefix / "etc/npmrc"


def by_bun(account):
    modules = account.home / ".bun/install/global/node_modules"
    package(account, modules / "tool")
    native_package(account, modules / "tool-native")
    link(account, account.home / ".bun/bin/tool", "../install/global/node_modules/tool/bin/tool.js")
    return account.home / ".bun/bin", modules.parent / ".npmrc"


def by_pnpm(account):
    top = account.environment["PNPM_HOME"] = account.outside / "pnpm"
    store = top / "store/v11/links/@"
    package(account, store / "tool/1/a/node_modules/tool")
    native_package(account, native := store / "tool-native/1/b/node_modules/tool-native")
    link(account, store / "tool/1/a/node_modules/tool-native", native)
    link(account, top / "global/v11/c/node_modules/tool", store / "tool/1/a/node_modules/tool")
    shim = (
        '#!/bin/sh\nbasedir=${0%/*}\nexec node  "$basedir/../global/v11/c/node_modules/tool/bin/tool.js" "$@"'
    )
    account.write(top / "bin/tool", shim, 0o755)
    return top / "bin", top / "config/rc"


def python_tool(account, venv):
    account.shell(f"python -m venv --without-pip '{venv}'")
    (packages,) = venv.glob("lib/*/site-packages")
    account.write(packages / "tool.py", "print('works')")
    return account.write(venv / "bin/tool", f"#!{venv}/bin/python\nimport tool", 0o755)


def by_pipx(account):
    program = python_tool(account, account.outside / "pipx/venvs/tool")
    link(account, account.home / ".local/bin/tool", program)
    return account.home / ".local/bin", account.outside / "pipx/venvs/tool/pip.conf"


def as_a_copied_script(account):
    python_tool(account, venv := account.outside / "my tools/tool")
    script = f"#!/bin/sh\n'''exec' '{venv}/bin/python' \"$0\" \"$@\"\n' '''\nimport tool"
    account.write(account.home / "bin/tool", script, 0o755)
    return account.home / "bin", venv / "uv-receipt.toml"


def like_claude_code(account):
    program = account.write(account.home / ".local/share/claude/versions/2.1.0", SAYS_WORKS, 0o755)
    link(account, account.home / ".local/bin/tool", program)
    return account.home / ".local/bin", account.home / ".claude/.credentials.json"


def like_older_claude_code(account):
    local = account.home / ".claude/local"
    package(account, local / "node_modules/tool")
    native_package(account, local / "node_modules/tool-native")
    link(account, local / "node_modules/.bin/tool", "../tool/bin/tool.js")
    account.write(local / "tool", f'#!/bin/sh\nexec "{local}/node_modules/.bin/tool" "$@"', 0o755)
    return local, account.home / ".claude/history.jsonl"


def like_codex(account):
    top = account.home / ".codex/packages/standalone"
    release = top / "releases/0.177.3-x86_64"
    account.write(release / "helpers/rg", SAYS_WORKS, 0o755)
    account.write(release / "bin/tool", '#!/bin/sh\n"$(dirname "$(realpath "$0")")/../helpers/rg"', 0o755)
    link(account, top / "current", release)
    link(account, account.home / ".local/bin/tool", top / "current/bin/tool")
    return account.home / ".local/bin", account.home / ".codex/auth.json"


def like_opencode(account):
    account.write(account.home / ".opencode/bin/tool", SAYS_WORKS, 0o755)
    return account.home / ".opencode/bin", account.home / ".opencode/auth.json"


INSTALLERS = (
    by_npm, by_nvm, by_bun, by_pnpm, by_pipx, as_a_copied_script, like_claude_code, like_older_claude_code,
    like_codex, like_opencode,
)  # fmt: skip


@pytest.mark.parametrize("install", INSTALLERS)
def test_a_tool_works_and_its_neighbours_stay_hidden(account, backend, needs, install):
    needs("npm")
    directory, private = install(account)
    account.write(private, SECRET)
    on_path = {"PATH": f"{account.environment['PATH']}:{directory}"}
    assert succeeded(account.run(*backend, *CODING, "tool", env=on_path)) == "works\n"

    # An entrypoint need not be on PATH.
    assert account.run(*backend, *CODING, "tool").returncode == 127
    assert succeeded(account.run(*backend, *CODING, "--entrypoint", "tool")) == "works\n"

    # The tool that the agent starts is found too, and then the private file is tried.
    done = account.run_shell(f"tool; cat '{private}'", *backend, env=on_path)
    assert (done.returncode, done.stdout) == (1, "works\n"), done.stderr


def test_an_entrypoint_works_with_a_kept_home(account, backend):
    like_claude_code(account)
    assert succeeded(account.run(*backend, "--home", "project", "--entrypoint", "tool")) == "works\n"


def test_an_unpacked_toolchain_brings_its_libraries_and_not_its_settings(account, backend):
    maven = account.home / "apache-maven"
    account.write(maven / "bin/m2.conf")
    account.write(maven / "lib/part", "works\n")
    account.write(maven / "conf/settings.xml", SECRET)
    account.environment["PATH"] += f":{maven}/bin"
    done = account.run(*backend, "cat", maven / "lib/part", maven / "conf/settings.xml")
    assert (done.returncode, done.stdout) == (1, "works\n")


def test_a_project_whose_bin_is_on_the_path_is_not_taken_for_a_toolchain(account, backend):
    other = account.home / "other"
    sources = [account.write(other / name, SECRET) for name in ("pkg/tool/main.go", "lib/app.rb")]
    account.write(other / "bin/irb", SAYS_WORKS, 0o755)
    account.environment["PATH"] += f":{other}/bin"
    done = account.run_shell(f"irb; cat {sources[0]} {sources[1]}", *backend)
    assert (done.returncode, done.stdout) == (1, "works\n")


@pytest.mark.parametrize("kind", ["link", "linked directory", "script", "link onward"])
def test_what_an_agent_plants_leads_nowhere(account, backend, kind):
    """The same link, made by the user outside the workspace, shows the package."""
    modules = account.outside / "private/node_modules"
    program = account.write(modules / "tool/tool", f'#!/bin/sh\nexec cat "{modules}/notes"', 0o755)
    account.write(modules / "notes", SECRET)
    planted, own = account.workspace / "bin", account.home / "bin"
    if kind == "link":
        link(account, planted / "tool", program)
    elif kind == "linked directory":
        link(account, account.outside / "links/tool", program)
        link(account, planted, account.outside / "links")
    elif kind == "script":
        account.write(planted / "tool", f'#!/bin/sh\nexec "{program}"', 0o755)
    else:
        link(account, account.workspace / "step", program)
        link(account, own / "tool", account.workspace / "step")
    account.environment["PATH"] += f":{own}:{planted}"
    assert SECRET not in account.run(*backend, *CODING, "tool").stdout
    assert account.errno_of(f"open('{modules}/notes')", *backend) in ABSENT

    link(account, own / "control", program)
    assert succeeded(account.run(*backend, "control")) == SECRET


def test_a_link_on_the_path_opens_no_document_and_no_credential(account, backend):
    document = account.write(account.home / "documents/plan", SECRET)
    key = account.write(account.home / ".ssh/key", SECRET, 0o700)
    for target in (document, document.parent, key):
        link(account, account.home / "bin" / target.name, target)
    account.environment["PATH"] += os.pathsep + str(account.home / "bin")
    for target in (document, key):
        assert account.errno_of(f"open('{target}')", *backend) in ABSENT
