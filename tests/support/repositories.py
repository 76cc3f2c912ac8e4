"""Git repositories for the tests of what git can do in a run."""

from support.account import succeeded

IDENTITY = "[user]\nname = Ada\nemail = ada@example.com\n[init]\ndefaultBranch = main\n"
LOCAL = "-c protocol.file.allow=always"  # for submodules that are cloned from a path


def with_repository(account, script=""):
    """The workspace becomes a repository with one commit, and the script then runs on the host."""
    account.write(account.home / ".gitconfig", IDENTITY)
    account.shell(f"git init -q; echo 1 >a; git add a; git commit -qm first\n{script}")
    return account


def with_remote(account):
    """Returns the options that let a run push to `origin`."""
    remote = account.outside / "remote.git"
    account.shell(f"git init -q --bare {remote}; git remote add origin {remote}")
    return "--grant", f"write:{remote}"


def local_settings(account, directory="."):
    lines = account.shell(f"git -C {directory} config --local --list").splitlines()
    return dict(line.partition("=")[::2] for line in lines)


def quietly(done):
    """The output of a command that neither failed nor complained."""
    assert [line for line in done.stderr.splitlines() if " backend lacks " not in line] == []
    return succeeded(done)
