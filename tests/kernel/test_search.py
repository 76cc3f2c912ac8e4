"""The search for secrets and protected paths has no depth limit and skips no directory."""

import os

import pytest

from support.account import SECRET, succeeded

PLACES = ("a/b/c/d/e/f", "node_modules/dep", ".venv/src/dep", ".cache/x", "x/__pycache__", "y/.git/objects/z")


def reported(account):
    events = account.events("--type", "protected-path-changed")
    return {os.path.relpath(path, account.workspace) for event in events for path in event["paths"]}


def test_secrets_and_hooks_are_guarded_wherever_they_are(account):
    account.shell("git init -q --bare deep/down/below/remote.git")
    hooks = [account.write("deep/down/below/remote.git/hooks/update", "kept")]
    for place in PLACES:
        account.shell(f"git init -q {place}")
        account.write(f"{place}/.env", SECRET)
        hooks += [account.write(f"{place}/{name}", "kept") for name in (".git/hooks/pre-commit", ".envrc")]
    plain = account.write("a/b/c/d/e/f/plain", "kept")
    script = "".join(f"echo changed >{path} || :;" for path in (*hooks, plain)) + f"grep -rs {SECRET} . || :"
    assert succeeded(account.run_shell(script)) == ""
    assert {hook.read_text() for hook in hooks} == {"kept"} and plain.read_text() == "changed\n"


def test_what_a_run_plants_is_reported_wherever_it_is(account, backend):
    script = "".join(f"git init -q {place};" for place in PLACES) + "git init -q --bare a/b/c/d/bare;"
    script += "cd node_modules; mkdir fake; touch fake/package.json fake/.envrc"
    succeeded(account.run_shell(script, *backend))
    hooks = {f"{place}/.git/hooks" for place in PLACES}
    assert reported(account) >= {*hooks, "a/b/c/d/bare/hooks", "node_modules/fake/.envrc"}


def test_packages_can_be_removed_whatever_they_ship(account):
    for name in ("package.json", ".env", ".vscode/settings.json"):
        account.write(f"node_modules/@scope/dep/{name}")
    account.write("env/lib/site-packages/tracer/boot/sitecustomize.py")
    succeeded(account.run_shell("echo x >node_modules/@scope/dep/.vscode/settings.json"))
    assert reported(account) == {"node_modules/@scope/dep/.vscode"}
    succeeded(account.run_shell("rm -r node_modules env"))


def test_a_branch_is_not_taken_for_a_secret(account):
    account.shell("git init -q -b fix.token")
    account.shell("git -c user.name=a -c user.email=a@example.com commit -qm a --allow-empty")
    assert succeeded(account.run_shell("git log --format=%s fix.token")) == "a\n"


@pytest.mark.thorough
def test_a_directory_too_deep_to_name_is_hidden(account):
    descend = "import os\nfor _ in range(30): os.makedirs('d' * 200, exist_ok=True); os.chdir('d' * 200)\n"
    succeeded(account.call("python", "-c", f"{descend}open('.env', 'w').write('{SECRET}')"))
    assert account.errno_of(f"{descend}open('.env')") == "EACCES"


def test_a_remembered_search_misses_nothing_new(account):
    account.shell("for i in $(seq 60); do mkdir -p src/$i/deep; done")
    succeeded(account.run_shell("true"))
    assert account.state_file("cache/search-v1-*")
    # The directory's modification time is put back.
    succeeded(account.run_shell("cd src/7; touch -r deep ../time; touch deep/.envrc; touch -r ../time deep"))
    assert reported(account) == {"src/7/deep/.envrc"}
    account.write("src/9/deep/.env", SECRET)
    assert succeeded(account.run("cat", "src/9/deep/.env")) == ""
