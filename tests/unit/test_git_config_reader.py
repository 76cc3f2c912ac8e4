"""We read git's configuration as the real git does."""

import os
import pwd
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agent_run._policy.git_settings import config_text
from agent_run._sandbox.host.files import Budget
from agent_run._sandbox.host.git import git_config, git_scopes
from agent_run._sandbox.host.git.git_scopes import UserConfig
from agent_run._sandbox.host.git.git_wildmatch import matches
from agent_run._sandbox.host.git.repository import Repository
from agent_run.errors import PolicyError
from support.real_git import VERSION, Git, examples, listed


@pytest.fixture
def git(tmp_path):
    git = Git(tmp_path)
    git("init", "-q", "-b", "topic/one", "Work/app")
    git.top = tmp_path / "Work/app"
    return git


def repository(git, top=None, **options):
    return Repository(str(top or git.top), UserConfig(git.environment), **options)


def assert_same_settings(git, top=None):
    found = repository(git, top)
    ours = [(setting.key, setting.value) for setting in found.config.in_force()]
    assert ours == listed(git("config", "-lz", cwd=top or git.top))
    assert found.problems + found.user.problems == []
    return dict(ours)


def joined(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


ODD = (
    '"',
    "\\",
    "\\\n",
    "\\\r\n",
    "\r",
    "\t",
    "\0",
    "\x0b",
    "\udcff",
    "\ufeff",
    "\n",
    "[",
    "]",
    "=",
    "#",
    ";",
)
VALUES = joined("a", "B c", " ", " ", '" x "', '""', '"#;"', "\\n", "\\t", "\\b", '\\"', "\\\\", "é", *ODD)
HEADERS = st.sampled_from(["[a]", "[A.B]", "[a-1]", "[.]", "[]", "[a ]", '[ "x"]', '[a "x" ]', "[a_b]", "[a"])
LINES = st.one_of(
    HEADERS,
    st.builds('[Sec \t"{}"]'.format, joined("a", "B", ".", " ", "\\\\", '\\"', "\\t", *ODD, most=3)),
    st.builds("{}={}".format, st.sampled_from(["k", "Key-2 ", "\tk\t", "[s] k"]), VALUES),
    st.builds("k = {}".format, VALUES),
    st.sampled_from(["bare", " bare\t", "bare # no", "# comment \\", "; x", "", "2k=v", "k_k=v", "k\r=v"]),
)
TEXTS = st.builds(
    lambda start, lines, ending, last: start + ending.join(lines) + last,
    st.sampled_from(["[s]\n", "\ufeff[s]\n", ""]),
    st.lists(LINES, max_size=4),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\n", "\r"]),
)


@examples(400)
@given(TEXTS)
@example("[s]\nk = " + "x" * 100_000 + "\\\n  y\n# comment \\\nj = 1\\")
@example('[s]\nk = "" a \\\n\nj = a ""\n')
def test_any_text_is_parsed_or_refused_as_git_does(git, text):
    done = git.attempt("config", "-lz", "-f", "-", input=os.fsencode(text))
    if done.returncode:
        with pytest.raises(git_config.Malformed):
            git_config.parse(text)
        return

    def comparable(pairs):
        """Older releases turn white space inside a value into spaces."""
        spaces = {} if VERSION >= (2, 45) else str.maketrans("\t\r", "  ")
        return [(key, value and value.translate(spaces)) for key, value in pairs]

    assert comparable(git_config.parse(text)) == comparable(listed(done.stdout))


SUBSECTIONS = joined("a", "B", ".", " ", '"', "\\", "]", "\t", "\r", "é").map("url.{}.insteadof".format)
WRITABLE = st.none() | VALUES.filter(lambda value: "\0" not in value)


@examples(100)
@given(st.lists(st.tuples(st.just("user.name") | SUBSECTIONS, WRITABLE), max_size=4))
def test_git_reads_back_what_we_write(git, pairs):
    assert listed(git("config", "-lz", "-f", "-", input=os.fsencode(config_text(pairs)))) == pairs


PATTERNS = joined(
    "a", "b", "A", "/", "/", "*", "*", "**", "**/", "/**", "?", "[ab]", "[!a]", "[^/]", "[a-c]",
    "[A-C]", "[]a]", "[a-]",
    "[[:upper:]]", "[[:alpha:]-]", "[[:no:]]", "[[:a]", "[\\]]", "[", "]", "-", "\\", "\\*",
    "é", most=5,
)  # fmt: skip


@examples(60)
@given(
    st.lists(PATTERNS, min_size=40, max_size=40), joined("a", "b", "A", "/", "/", "]", "-", "*", "é", most=4)
)
def test_patterns_match_as_gits_do(git, patterns, url):
    (git.home / "hit").write_text("[hit]\nhit")
    pairs = [(f"includeif.hasconfig:remote.*.url:{pattern}.path", "hit") for pattern in patterns]
    (git.home / ".gitconfig").write_text(config_text([("remote.r.url", url), *pairs]))
    assert_same_settings(git)


@examples(30)
@given(st.lists(PATTERNS, min_size=40, max_size=40), st.sampled_from(["a", "A", "aB", "b/A", "-"]))
def test_patterns_that_ignore_case_match_as_gits_do(git, patterns, name):
    git("init", "-q", f"in/{name}")
    (git.home / "hit").write_text("[hit]\nhit")
    pairs = [(f"includeif.gitdir/i:~/in/{pattern}/.git.path", "hit") for pattern in patterns]
    (git.home / ".gitconfig").write_text(config_text(pairs))
    assert_same_settings(git, git.home / "in" / name)


def test_no_text_takes_all_the_time_or_memory():
    for text in ("a=\\\n" * 300_000 + '"', f'[a "{"x" * 500_000}"]\n' + "k\n" * 250_000):
        with pytest.raises(git_config.Malformed):
            git_config.parse(text)


def test_no_pattern_is_slow():
    assert not matches("*a" * 200 + "b", "a" * 400, git_scopes.time_limit())
    assert not matches("**/" * 200 + "b", "a/" * 200, git_scopes.time_limit())


def test_a_condition_that_takes_too_long_is_refused(git, monkeypatch):
    monkeypatch.setattr(git_scopes, "time_limit", lambda: Budget("Shorten it", 0.05))
    pairs = [("remote.r.url", "a" * 5000), (f"includeif.hasconfig:remote.*.url:{'*a' * 5000}.path", "more")]
    (git.top / ".git/config").write_text(config_text(pairs))
    (git.top / ".git/more").write_text("[a]\nb")
    with pytest.raises(PolicyError, match="Shorten it"):
        repository(git).config.in_force()


@pytest.mark.parametrize("key", ["core.hookspath", "core.worktree", "init.templatedir", "include.path"])
def test_a_path_that_is_too_long_for_git_is_not_followed(git, key):
    (git.top / ".git/config").write_text(config_text([(key, "a/" * 3000)]))
    (git.top / ".git/commondir").write_text("a/" * 3000)
    with mock.patch("os.readlink", wraps=os.readlink) as readlink:
        assert f"{git.top}/.git/config" in repository(git).executed_paths()
    assert readlink.call_count < 3000


@pytest.mark.parametrize("name", ["config", "index"])
def test_many_repositories_together_cannot_fill_the_memory(git, monkeypatch, name):
    monkeypatch.setattr(git_scopes, "_MAX_BYTES_IN_ALL", 1 << 20)
    (git.top / ".git" / name).write_text("#" * 400_000)
    user = UserConfig(git.environment)
    first, second, third = (Repository(str(git.top), user) for _ in range(3))
    first.tracks(f"{git.top}/a")
    second.tracks(f"{git.top}/a")
    with pytest.raises(PolicyError, match=f"over 1 MB, counting {git.top}/.git/{name}"):
        third.tracks(f"{git.top}/a")


CONDITIONS = {
    "gitdir:~/Work/": True, "gitdir:~/work/": False, "gitdir/i:~/work/": True, "gitdir:./Work/": True,
    "gitdir:app/.git": True, "gitdir:app": False, "gitdir:~/*/.git": False, "gitdir:~/**/.git": True,
    "gitdir:": True, "onbranch:topic/": True, "onbranch:topic": False, "onbranch:*": False,
    "onbranch:*/o?e": True, "hasconfig:remote.*.url:https://example.com/**": True,
    "hasconfig:remote.*.url:https://example.com/*": False, "unknown:x": False, "GITDIR:~/": False,
}  # fmt: skip


if VERSION >= (2, 56):
    CONDITIONS |= {
        "worktree:~/Work/": True,
        "worktree:app": True,
        "worktree:.git": False,
        "worktree/i:APP": True,
    }


@pytest.mark.parametrize("condition", CONDITIONS)
def test_each_kind_of_condition(git, condition):
    git("remote", "add", "origin", "https://example.com/team/app", cwd=git.top)
    (git.home / "more").write_text("[user]\nname = Included")
    (git.home / ".gitconfig").write_text(f'[includeIf "{condition}"]\npath = more')
    assert ("user.name" in assert_same_settings(git)) == CONDITIONS[condition]


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CONFIG_HOME": "{}/xdg"},
        {"XDG_CONFIG_HOME": ""},
        {"GIT_CONFIG_GLOBAL": "{}/chosen"},
        {"GIT_CONFIG_GLOBAL": "/dev/null"},
        {"GIT_CONFIG_SYSTEM": "{}/chosen"},
        {"GIT_CONFIG_SYSTEM": "{}/chosen", "GIT_CONFIG_NOSYSTEM": "no"},
        {"GIT_CONFIG_NOSYSTEM": "0"},
        {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "A.B.C", "GIT_CONFIG_VALUE_0": " x#"},
        {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "include.path", "GIT_CONFIG_VALUE_0": "~/chosen"},
        {"GIT_CONFIG_PARAMETERS": "'a.B=x=y' 'a.x=y.K'='it'\\''s'\\!'' 'a.c'= 'a.d' 'a.e'=''"},
    ],
)
def test_every_scope_in_order(git, variables):
    for name in (
        ".gitconfig",
        ".config/git/config",
        "xdg/git/config",
        "chosen",
        "Work/app/.git/config.worktree",
    ):
        (git.home / name).parent.mkdir(parents=True, exist_ok=True)
        (git.home / name).write_text(f"[from]\nfile = {name}")
    git.environment |= {name: value.format(git.home) for name, value in variables.items()}
    assert_same_settings(git)


def test_a_linked_worktree_has_settings_of_its_own(git):
    git.shell("git commit -qm x --allow-empty; git config extensions.worktreeConfig true", git.top)
    git.shell("git worktree add -q ../linked; git config --worktree a.b main", git.top)
    git("config", "--worktree", "a.b", "linked", cwd=git.home / "Work/linked")
    assert assert_same_settings(git)["a.b"] == "main"
    assert assert_same_settings(git, git.home / "Work/linked")["a.b"] == "linked"


def test_big_files_and_many_includes(git):
    for number in range(50):
        (git.home / f"{number}.inc").write_text(f"[n]\nn = {number}\n")
    includes = "".join(f"[include]\npath = {number}.inc\n" for number in range(51))
    (git.home / ".gitconfig").write_text(f"# {'x' * 100}\n" * 20_000 + includes)
    assert assert_same_settings(git)["n.n"] == "49"


@pytest.mark.parametrize(
    "value", ["~", "~/a", f"~{pwd.getpwuid(os.getuid()).pw_name}/a", "%(prefix)/a", "a/~"]
)
def test_paths_expand_as_in_git(git, value):
    expected = git("-c", f"a.b={value}", "config", "--type=path", "a.b").decode().strip()
    assert UserConfig(git.environment).expand(value) == expected


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("echo '[broken' >>.git/config", "is not valid"),
        ("git config include.path config", "circle"),
        ("mkfifo .git/pipe; printf '[include]\\npath=pipe\\n' >>.git/config", "not a regular file"),
        (
            f"truncate -s {git_scopes.MAX_BYTES} .git/big; printf '[include]\\npath=big\\n' >>.git/config",
            "too large",
        ),
    ],
)
def test_what_cannot_be_read_is_said_and_the_rest_is_protected(git, script, why):
    git.shell(f"mkdir hooks; {script}; printf '[core]\\nhooksPath=hooks\\n' >>.git/config", git.top)
    found = repository(git)
    assert f"{git.top}/hooks" in found.executed_paths()
    (problem,) = found.problems
    assert why in problem and f"{git.top}/.git/" in problem


def executed_in_tree(git):
    found = (os.path.relpath(path, git.top) for path in repository(git).executed_paths())
    return {path for path in found if not path.startswith((".git/", ".."))}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hook.lint.command", "tools/x --fix src"),
        ("hook.lint.command", "A=1 exec env B=2 sh -e tools/x src/main.py"),
        ("hook.lint.command", 'bash -o pipefail -c "cd tools && ./x"'),
        ("hook.lint.command", '"$(git rev-parse --show-toplevel)/tools/x"'),
        ("hook.lint.command", "uv run python3 -u $HOME/Work/app/tools/x"),
        ("alias.edit", "!$(git var GIT_EDITOR) src/main.py; `tools/x` src/main.py"),
        ("alias.check", "!(cat $(ls) src/main.py) && sh $(echo -e) tools/x"),
        ("core.fsmonitor", "tools/x"),
        ("filter.a.clean", "sed -f tools/x"),
        ("filter.a.b.process", "node tools/x"),
        ("diff.a.textconv", "cat src/main.py | ./tools/x"),
        ("merge.a.driver", "timeout 5 'tools/x' %O %A %B"),
        ("core.sshCommand", "ssh -F tools/x"),
        ("credential.https://example.com.helper", "!f() { . tools/x; }; f"),
        ("core.editor", "~/Work/app/tools/x"),
        ("pager.log", "tools/x|less"),
        ("alias.check", "!pytest src/main.py\ntools/x"),
        ("gpg.ssh.program", ":(optional)tools/x"),
        ("remote.a.url", "ext::tools/x %S"),
        ("submodule.a.update", "!tools/x"),
    ],
)
@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_the_script_that_a_command_runs_counts_and_its_input_does_not(git, scope, key, value):
    git.shell("mkdir tools src; touch tools/x src/main.py", git.top)
    assert executed_in_tree(git) == set()
    git("config", scope, key, value, cwd=git.top)
    assert executed_in_tree(git) == {"tools/x"}


def test_a_program_on_the_path_counts_if_it_lies_in_the_repository(git):
    git.shell("mkdir bin; touch bin/strip bin/other; git config filter.a.clean strip", git.top)
    git.environment["PATH"] += f":{git.top}/bin"
    assert executed_in_tree(git) == {"bin/strip"}


def test_hooks_at_the_top_do_not_take_the_whole_repository(git):
    git.shell("touch pre-commit README; git config core.hooksPath .", git.top)
    assert executed_in_tree(git) == {"pre-commit"}


def test_a_bare_repository_runs_its_hooks_from_its_own_directory(git):
    git.shell("git init -q --bare bare; mkdir bare/mine; git -C bare config core.hooksPath mine")
    found = repository(git, git.home / "bare", is_bare=True).executed_paths()
    assert {f"{git.home}/bare/{name}" for name in ("mine", "config", "hooks")} <= set(found)
