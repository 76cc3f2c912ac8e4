"""A hidden env file is empty to the programs that load it."""

import pytest

from support.account import CODING, SECRET, succeeded

COMMIT = "git -c user.name=a -c user.email=a@example.com commit -q"


@pytest.mark.parametrize("grants", [("--grant", "subprocess"), CODING], ids=["read-only", "writable"])
def test_a_loader_goes_on_with_nothing(account, grants):
    names = (".env", ".env.local", "web/.env.production", "prod.env", "linked/.env")
    for name in (*names[:-1], "settings"):
        account.write(name, f"KEY={SECRET}\n")
    account.shell("mkdir linked; ln -s ../settings linked/.env")
    load = "".join(f"test -f {name}; . ./{name}; " for name in names) + 'echo "[$KEY]"'
    assert succeeded(account.run(*grants, "--hide", "prod.env", "sh", "-ec", load)) == "[]\n"
    assert SECRET in succeeded(account.run(*grants, "sh", "-ec", load))


def test_a_write_fails_and_changes_nothing(account):
    secret = account.write(".env", SECRET)
    for statement in ("open('.env', 'w')", "open('.env', 'a')", "os.truncate('.env', 0)"):
        assert account.errno_of(statement, *CODING) == "EROFS"
    assert account.errno_of("open('new', 'w'); os.replace('new', '.env')", *CODING) == "EBUSY"
    assert secret.read_text() == SECRET


@pytest.mark.parametrize("decoy", ["", "app/.git/nothing"], ids=["plain", "beneath a false repository"])
def test_git_never_commits_a_tracked_one_as_empty(account, decoy):
    account.write("app/.env", "A=1\n")
    account.shell(f"git init -q; git add -A; {COMMIT} -m first")
    account.write("app/.env", SECRET)
    account.write(".env.local", SECRET)
    account.write(decoy or "other")
    account.run_shell(f"git add -A || :; {COMMIT} --allow-empty -am second")
    assert account.shell("git show HEAD:app/.env") == "A=1\n"
    assert ".env.local" not in account.shell("git ls-files")
