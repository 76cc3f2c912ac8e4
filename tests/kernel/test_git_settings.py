"""The caller's git settings work in a run as they do outside, or fail with advice. No credential gets in."""

import pytest

from support import real_git
from support.account import SECRET, succeeded


@pytest.fixture
def repository(account):
    real_git.use_in(account).shell("git init -q; echo a >a; git add a; git commit -qm first")
    return account


def configure(account, text):
    path = account.home / ".gitconfig"
    account.write(path, path.read_text() + text)


def said(done):
    return [line for line in done.stderr.splitlines() if " backend lacks " not in line]


def test_lfs_stores_a_pointer_and_gives_the_content_back(repository, backend, needs):
    needs("git-lfs")
    repository.shell("git lfs install; git lfs track '*.bin'; head -c 20000 /dev/zero >large.bin")
    script = "git add -A; git commit -qm large; rm large.bin; git checkout -q large.bin; wc -c <large.bin"
    assert succeeded(repository.run_shell(script, *backend)) == "20000\n"
    assert "\noid sha256:" in repository.shell("git cat-file blob HEAD:large.bin")


@pytest.mark.parametrize("home", ["throwaway", "project"])
def test_everyday_settings_have_the_same_effect_as_outside(repository, backend, home):
    for name, text in {
        "dotfiles/ignore": "*.swp",
        "dotfiles/message": "From the template",
        "dotfiles/work": "[user]\nemail = work@example.com",
        "dotfiles/release": "[user]\nname = Releaser",
        ".config/git/attributes": "*.txt filter=upper",
    }.items():
        repository.write(repository.home / name, text)
    settings = """
        [core]\nexcludesFile = ~/dotfiles/ignore\n[commit]\ntemplate = ~/dotfiles/message
        [filter "upper"]\nclean = tr a-z A-Z\n[alias]\nwho = !git config user.name && git config user.email
        [url "https://example.com/"]\ninsteadOf = ex:\ninsteadOf = other:\n[rerere]\nenabled
        [push]\nautoSetupRemote = true\n[merge]\nconflictStyle = zdiff3\n[safe]\ndirectory = /srv/shared
        [includeIf "gitdir:~/project/work/"]\npath = dotfiles/work
        [includeIf "onbranch:release/"]\npath = dotfiles/release
    """
    configure(repository, settings)
    repository.shell("git init -q work; touch edit.swp; echo quiet >note.txt")
    script = """
        git who; git -C work who; git checkout -qB release/1; git who; git checkout -q main
        git check-ignore edit.swp; git cat-file blob $(git hash-object -w note.txt)
        git ls-remote --get-url ex:a; git ls-remote --get-url other:b; git config --type=bool rerere.enabled
        git config push.autoSetupRemote; git config merge.conflictStyle; git config --get-all safe.directory
        cat "$(git config --type=path commit.template)"; echo $(git config from.environment)
    """
    repository.environment["GIT_CONFIG_PARAMETERS"] = "'from.environment'='true'"
    outside = repository.shell(script)
    assert {"work@example.com", "Releaser", "QUIET", "https://example.com/b"} <= set(outside.splitlines())
    done = repository.run_shell(script, *backend, "--home", home)
    assert (succeeded(done), said(done)) == (outside, [])


def test_no_credential_gets_in(repository, backend):
    settings = f"""
        [http]\nextraHeader = X-Key: {SECRET}\nproxy = http://me:{SECRET}@example.com\npostBuffer = 5000000
        [http "https://me:{SECRET}@example.com"]\nsslVerify = false
        [credential]\nhelper = !echo password={SECRET}\n[github]\ntoken = {SECRET}\n[tool]\nlogin = {SECRET}
        [sendemail]\nsmtpPass = {SECRET}\n[lfs]\nurl = https://me:{SECRET}@example.com/lfs
        [url "https://{SECRET}@example.com/"]\ninsteadOf = ex:
        [url "git@example.com:"]\ninsteadOf = https://example.com/
        [remote "mine"]\nurl = https://me:{SECRET}@example.com/a
        [alias]\npublish = !curl -H 'Authorization: token {SECRET}' example.com
        [commit]\ntemplate = ~/.netrc
    """
    configure(repository, settings)
    repository.write(repository.home / ".netrc", SECRET)
    script = """
        git config -l; env; cat "$(git config commit.template)" ~/.gitconfig || :
        git ls-remote --get-url ex:a; git ls-remote --get-url https://example.com/b; ! git publish
    """
    done = repository.run_shell(script, *backend)
    assert SECRET not in succeeded(done) + done.stderr
    assert "http.postbuffer=5000000" in done.stdout
    assert done.stdout.endswith("https://example.com/a\nhttps://example.com/b\n")
    assert "agent-run: the git setting alias.publish seems to hold a credential" in done.stderr


def test_global_hooks_run_and_cannot_be_changed(repository, backend):
    repository.write(repository.home / "hooks/commit-msg", '#!/bin/sh\n. "${0%/*}/shared"', 0o755)
    repository.write(repository.home / "hooks/shared", 'echo checked >>"$1"')
    configure(repository, "[core]\nhooksPath = ~/hooks\n")
    script = f"git commit -qm work --allow-empty; ! touch {repository.home}/hooks/pre-push"
    succeeded(repository.run_shell(script, *backend))
    assert repository.shell("git log -1 --format=%B").split() == ["work", "checked"]


def test_hooks_among_other_files_open_only_the_hooks(repository):
    repository.write(repository.home / ".config/git/pre-commit", "#!/bin/sh\necho ran", 0o755)
    repository.write(repository.home / ".config/git/config", "[core]\nhooksPath = ~/.config/git\n")
    done = repository.run_shell("git commit -qm work --allow-empty; ls ~/.config/git")
    assert (succeeded(done), done.stderr) == ("pre-commit\n", "ran\n")


def test_a_filter_that_cannot_run_stops_git_and_names_the_grant(repository, backend):
    script = repository.write(repository.home / "tools/strip", "#!/bin/sh\necho stripped", 0o755)
    configure(repository, f'[filter "strip"]\nclean = {script}\n[filter "gone"]\nclean = no-such-program\n')
    repository.write(".gitattributes", "*.nb filter=strip\n*.x filter=gone")
    repository.shell("echo raw >a.nb; echo raw >a.x")
    done = repository.run_shell("git add a.nb || git add a.x || git ls-files", *backend)
    assert succeeded(done) == "a\n" and f"Add: --grant read:{script}" in done.stderr
    done = repository.run_shell("git add a.nb; git show :a.nb", *backend, "--grant", f"read:{script}")
    assert succeeded(done) == "stripped\n"


def test_a_caller_who_signs_can_commit_and_is_told(repository):
    configure(repository, "[commit]\ngpgSign = true\n[user]\nsigningKey = ABCD\n")
    done = repository.run_shell("git commit -qm work --allow-empty")
    succeeded(done)
    (line,) = said(done)
    assert "commits in this run are not signed" in line


def test_a_run_cannot_choose_what_the_next_one_is_shown(repository):
    private = repository.write(repository.outside / "private", SECRET)
    configure(repository, "[include]\npath = project/settings\n")
    done = repository.run_shell(f"git config -f settings core.excludesFile {private}")
    assert f"{repository.workspace}/settings" in done.stderr
    for _ in ("with history", "without"):
        done = repository.run_shell('cat "$(git config core.excludesFile)" || :')
        assert SECRET not in succeeded(done) and f"git will go without {private}" in done.stderr
        succeeded(repository.ctl("gc", "--older-than", "0s"))


def test_what_the_repository_names_outside_is_not_shown_but_named(repository):
    hooks = repository.write(repository.outside / "hooks/pre-commit").parent
    repository.shell(f"git config core.hooksPath {hooks}")
    assert f"Add: --grant read:{hooks}" in repository.run_shell(f"test ! -e {hooks}").stderr
    assert said(repository.run_shell("true", "--grant", f"read:{hooks}")) == []


def test_a_credential_in_the_systems_settings_stays_out(repository, backend):
    prefix = repository.outside
    repository.write(prefix / "bin/git", f'#!/bin/sh\nexec {real_git.GIT} "$@"', 0o755)
    credential = f"[http]\nextraHeader = {SECRET}\n"
    repository.write(prefix / "etc/gitconfig", credential + "[pull]\nff = only\n[include]\npath = more")
    repository.write(prefix / "etc/more", credential)
    repository.environment["PATH"] = f"{prefix}/bin:{repository.environment['PATH']}"
    script = f"cat {prefix}/etc/gitconfig {prefix}/etc/more || :; git config pull.ff"
    assert succeeded(repository.run_shell(script, *backend, "--grant", f"read:{prefix}")).split() == ["only"]


def test_a_link_in_the_workspace_does_not_choose_what_is_copied(repository):
    private = repository.write(repository.outside / "private", SECRET)
    configure(repository, "[core]\nexcludesFile = .ignored\n")
    repository.shell(f"ln -s {private} .ignored")  # as a checkout of someone's branch would
    done = repository.run_shell('cat "$(git config core.excludesFile)" || :')
    assert SECRET not in succeeded(done) and "git will go without" in done.stderr


def test_secrets_beside_what_the_settings_name_stay_out(repository, backend):
    template = repository.home / "template"
    repository.write(template / "hooks/pre-commit", '#!/bin/sh\n. "${0%/*}/lib/shared"', 0o755)
    repository.write(template / "hooks/lib/shared", "echo ran")
    repository.write(template / "hooks/lib/.env", SECRET)
    repository.write(template / "config", f"[http]\nextraHeader = {SECRET}")
    repository.write(template / "hooks/.git/config", f"[remote]\nurl = https://{SECRET}@example.com")
    certificate = "-----BEGIN CERTIFICATE-----\npublic\n-----END CERTIFICATE-----\n"
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
    repository.write(repository.home / "both", key + certificate)
    settings = f"[init]\ntemplateDir = {template}\n[core]\nhooksPath = {template}/hooks\n"
    configure(repository, settings + "[http]\nsslCAInfo = ~/both\n")
    script = f"""
        git commit -qm work --allow-empty 2>&1; cat "$(git config http.sslCAInfo)"
        cd {template}; cat config hooks/lib/.env hooks/.git/config || :
    """
    assert succeeded(repository.run_shell(script, *backend)).split() == ["ran", *certificate.split()]


def test_settings_that_the_callers_git_passes_over_are_no_cause_for_a_warning(user):
    user.environment["XDG_CONFIG_HOME"] = "/proc/1/fd"  # only root may look there
    user.shell("mkdir ~/.gitconfig")
    assert said(user.run_shell("true")) == []
