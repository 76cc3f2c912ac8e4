import pytest

from support.account import CODING, SECRET, succeeded

COMMIT = "mkdir -p src; echo x >src/new; git add -A; git commit -qm work"


@pytest.fixture
def repository(account):
    account.write(account.home / ".identity", '[user]\n\tname = "Test Caller" # a comment\n')
    config = f"[user]\nemail=caller@example.com\n[include]\npath=.identity\n[http]\nextraHeader={SECRET}"
    account.write(account.home / ".gitconfig", config)
    account.shell("git init -q; echo a >a; git add a; git commit -qm first")
    return account


def last_commit(account, directory="."):
    return account.shell(f"git -C {directory} show --name-only --format='%an <%ae>'").split("\n\n")


def test_commit_with_the_callers_name_and_only_the_users_files(repository):
    repository.write(".env", SECRET)
    repository.write("deep/er/.env.local", SECRET)
    repository.write(repository.home / ".config/git/ignore", "*.swp")
    repository.write("edit.swp")
    done = repository.run_shell(f"{COMMIT}; git mv a deep/er/; git reset -q --hard; git config -l")
    assert SECRET not in succeeded(done) and done.stderr == ""
    assert last_commit(repository) == ["Test Caller <caller@example.com>", "src/new\n"]


def test_a_new_repository_works_and_is_reported(repository):
    repository.shell("rm -rf .git; touch .env")
    done = repository.run_shell(f"git init -q; {COMMIT}")
    succeeded(done)
    assert last_commit(repository)[1] == "a\nsrc/new\n"
    assert f"{repository.workspace}/.git/hooks" in done.stderr


def test_commit_in_a_linked_worktree(repository):
    repository.shell("git worktree add -q ../linked; echo private >untracked")
    main, linked = repository.workspace, repository.home / "linked"
    done = repository.run_shell(COMMIT, cwd=linked)
    assert (done.returncode, done.stderr) == (0, "")
    assert last_commit(repository, linked) == ["Test Caller <caller@example.com>", "src/new\n"]
    for path, errno in {
        main / "untracked": "ENOENT",
        main / ".git/hooks/pre-commit": "EROFS",
        main / ".git/packed-refs": "EROFS",
        main / ".git/worktrees/linked/commondir": "EROFS",
        linked / ".git": "EROFS",
    }.items():
        mode = "r" if errno == "ENOENT" else "a"
        assert repository.errno_of(f"open('{path}', '{mode}')", *CODING, cwd=linked) == errno, path


def test_a_forged_worktree_pointer_opens_nothing(repository):
    repository.shell("git worktree add -q ../linked; mkdir ../forged; cp ../linked/.git ../forged/")
    peek = f"os.listdir('{repository.workspace}/.git/objects')"
    assert repository.errno_of(peek, cwd=repository.home / "forged") == "ENOENT"
    assert repository.errno_of(peek, cwd=repository.home / "linked") == "OK"


PROTECTED = [
    ".git/hooks/pre-commit", ".git/config", ".git/commondir", ".git/config.worktree",
    ".git/modules/lib/config", "lib/.git", ".envrc",
    ".claude/settings.json", ".vscode/tasks.json", ".mcp.json", "apps/web/.envrc",
]  # fmt: skip


def test_files_that_the_host_runs_cannot_be_changed_or_moved(account):
    for path in PROTECTED:
        account.write(path, "#")
    done = account.run_python(
        f"""
        import errno, os
        def attempt(action, *arguments):
            try:
                action(*arguments)
            except OSError as error:
                return errno.errorcode[error.errno]
        for path in {PROTECTED}:
            is_a_copy = path == ".git/config.worktree"  # the host's file is checked below
            assert attempt(open, path, "w") == (None if is_a_copy else "EROFS"), path
            assert attempt(os.link, path, "alias") == "EXDEV", path
            while path:
                assert attempt(os.rename, path, path + ".moved") in ("EBUSY", "EROFS"), path
                path = os.path.dirname(path)
        open("plain", "w").close()
        os.rename("plain", "apps/web/plain")
        """,
        *CODING,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert {(account.workspace / path).read_text() for path in PROTECTED} == {"#"}
    assert account.errno_of("open('.envrc', 'w')", *CODING, "--grant", "write:.envrc") == "OK"


def test_hooks_kept_elsewhere_are_protected_too(repository):
    repository.write("tools/hook", ".")
    repository.write("githooks/pre-push", ".")
    repository.write("direnv.sh", ".")
    repository.shell("ln -s ../../tools/hook .git/hooks/pre-commit; ln -s direnv.sh .envrc")
    assert repository.errno_of("open('tools/hook', 'w')", *CODING) == "EROFS"
    assert repository.errno_of("open('direnv.sh', 'w')", *CODING) == "EROFS"
    assert repository.errno_of("os.unlink('.envrc')", *CODING) == "EBUSY"
    assert repository.errno_of("open('githooks/pre-push', 'w')", *CODING) == "OK"
    repository.shell("git config core.hooksPath githooks")
    assert repository.errno_of("open('githooks/pre-push', 'w')", *CODING) == "EROFS"


def test_new_protected_paths_are_reported_when_the_run_ends(repository):
    done = repository.run_shell("touch .envrc .git/config.worktree ordinary")
    (event,) = repository.events("--type", "protected-path-changed")
    expected = [f"{repository.workspace}/{name}" for name in (".envrc", ".git/config.worktree")]
    assert (event["code"], event["paths"]) == ("new", expected)
    assert all(path in done.stderr for path in expected)
    assert repository.types()[-1] == "ended"


@pytest.mark.parametrize("index_version", [2, 4])
def test_a_committed_env_file_is_no_secret_until_it_is_edited(repository, index_version):
    repository.shell(f"git update-index --index-version {index_version}; mkdir app; echo A=1 >app/.env")
    repository.shell("touch app/.editorconfig; git add -A; git commit -qm env")
    assert succeeded(repository.run("cat", "app/.env")) == "A=1\n"
    repository.write("app/.env", SECRET)
    assert SECRET not in succeeded(repository.run("cat", "app/.env"))


def test_putting_a_secrets_name_in_the_index_does_not_reveal_it(repository):
    repository.write(".env", SECRET)
    succeeded(repository.run_shell("git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),.env"))
    assert SECRET not in succeeded(repository.run("cat", ".env"))
    assert succeeded(repository.run("--grant", "read:.env", "cat", ".env")) == SECRET


def test_hiding_tracked_files_does_not_commit_their_deletion(repository):
    repository.shell("mkdir private; echo x >private/notes; git add -A; git commit -qm notes")
    succeeded(repository.run_shell(COMMIT, "--hide", "private"))
    assert last_commit(repository)[1] == "src/new\n"
