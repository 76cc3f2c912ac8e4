"""The files of a repository, any of which an agent can write."""

import contextlib
import os
import struct

from agent_run._policy import git_credentials, git_merge
from agent_run._policy.git_settings import config_text
from agent_run._policy.options import build_policy, parse_options
from agent_run._sandbox.host.git import (
    git_alternates,
    git_commands,
    git_conditions,  # noqa: F401  (it is imported late, and would then not be traced for coverage)
    git_config,
    git_config_edit,
    git_index,
    git_stand_ins,
    git_wildmatch,
)
from agent_run._sandbox.host.git.git_scopes import Unreadable, UserConfig, time_limit
from agent_run._sandbox.host.git.repository import Repository
from agent_run.errors import PolicyError
from unit.fuzz.target import target, written

_CONFIG = rb"""[core]
	hooksPath = tools/hooks ; shared
	editor = "sh -c 'cd tools && ./edit \"$1\"'"
	worktree = ..
[remote "origin"]
	url = https://user:dummy@example.com/a.git
[branch "ma\"in"] remote = ori\
gin
[http "https://example.com/"]
	extraHeader = Authorization: dummy
[alias]
	check = !uv run python -m tools.check
	bare
"""
_INCLUDES = b"""[include]
path = more
[includeIf "gitdir/i:./**/[a-z]*/"]
path = ~/other
[includeIf "onbranch:topic/"]
path = %(prefix)/x
[includeIf "hasconfig:remote.*.url:https://**"]
path = :(optional)../more
[extensions]
worktreeConfig = true
"""
_CONFIG_WORDS = (b"\\\n", b"[a]", b'[a "b"]', b"#", b";", b"=", b"://", b"@", b"config", b"../", b"~root/")
_POLICY = build_policy(parse_options({"grants": ["network:example.com"]}), ("true",), cwd="/")


@target(_CONFIG, _INCLUDES, words=_CONFIG_WORDS, refusals=(git_config.Malformed,))
def git_settings(data, folder):
    text = os.fsdecode(data)
    git_config.parse_parameters(text)
    git_credentials.may_hold_credentials(text)
    pairs = git_config.parse(text)
    git_credentials.without_credentials(pairs, _POLICY)
    git_merge.merge({}, git_merge.by_key(pairs), {}, may_add_worktree_config=True)
    if b"\0" not in data and all(key.partition(".")[0] and "." in key for key, _ in pairs):
        assert git_config.parse(config_text(pairs)) == pairs
    return True


@target(_CONFIG, words=_CONFIG_WORDS)
def git_settings_edit(data, folder):
    changes = {"user.name": ["A"], "core.editor": [], "remote.origin.url": ["x"]}
    try:
        result = git_config_edit.edited(os.fsdecode(data), changes)
    except ValueError as error:
        assert isinstance(error, git_config.Malformed) or "too unusual" in str(error), error
        return False
    found = git_merge.by_key(git_config.parse(result))
    assert {key: found.get(key, []) for key in changes} == changes
    return True


def _repository(folder, top="top"):
    variables = {"HOME": str(folder), "PATH": "/usr/bin:bin", "GIT_CONFIG_NOSYSTEM": "1"}
    return Repository(str(folder / top), UserConfig(variables))


@target(_CONFIG, _INCLUDES, words=_CONFIG_WORDS, refusals=(PolicyError,))
def git_repository(data, folder):
    written(folder / "top/.git/config", data)
    repository = _repository(folder)
    repository.executed_paths()
    repository.config.in_force()
    return not repository.problems


@target(b"gitdir: ../admin\n../top/.git\nref: refs/heads/topic/a\n", words=(b"../", b"/", b"loop/"))
def git_pointers(data, folder):
    """Its three lines are the files .git, commondir and HEAD."""
    if not (folder / "loop").is_symlink():
        (folder / "loop").symlink_to("loop")
        written(folder / "top/.git/config", _INCLUDES)
    for name, line in zip(
        ("linked/.git", "admin/commondir", "admin/HEAD"), data.split(b"\n", 2), strict=False
    ):
        written(folder / name, line)
    repository = _repository(folder, "linked")
    repository.executed_paths()
    repository.config.in_force()
    return repository.common == str(folder.resolve() / "top/.git")


@target(b'# lenders\n../lender\n"../len\\144er"\n', words=(b"../", b"\\0", b"\\000", b"\\777", b"objects"))
def git_lenders(data, folder):
    (folder / "lender/pack").mkdir(parents=True, exist_ok=True)
    written(folder / "objects/info/alternates", data)
    return git_alternates.borrowed_by([str(folder / "objects")], lambda _: False)


def _index(version, names, extensions=b""):
    entries = []
    for name in names:
        entry = struct.pack(">24xI8xI20sH", 0o100644, 5, b"i" * 20, len(name))
        entry += b"\1" + name + b"\0" if version == 4 else name + bytes(8 - (len(entry) + len(name)) % 8)
        entries.append(entry)
    return struct.pack(">4sII", b"DIRC", version, len(names)) + b"".join(entries) + extensions + bytes(20)


def _extension(name, content):
    return struct.pack(">4sI", name, len(content)) + content


_BITMAPS = b"".join(struct.pack(">IIQQI", 64, 2, 1 << 33, bits, 0) for bits in (0b100, 0b1))


@target(
    _index(2, [b".env", b"a/b"], _extension(b"TREE", b"\x002 0\n" + bytes(20))),
    _index(3, [b".env", b"a/"], _extension(b"sdir", b"")),
    _index(4, [b"a/b", b"c", b"d/e"]),
    _index(2, [b"", b"new"], _extension(b"link", b"s" * 20 + _BITMAPS)),
    words=(b"link", b"\x40\x00", b"\0\0\0\4", b"\0\x1e\x84\x80"),
    refusals=(Unreadable,),
)
def git_index_file(data, folder):
    if not (shared := folder / f"sharedindex.{'73' * 20}").exists():
        written(shared, _index(2, [b".env", b"a/b", b"c"]))
    written(folder / "index", data)
    git_index.equals_a_tree(data)
    index = git_index.Index(str(folder), 20, lambda *_: None)
    with contextlib.suppress(Unreadable):
        index.covers(b"a/b/c")
    for name in list(index.entries)[:5]:
        assert index.entry(name) == index.entries[name] and index.covers(name)
    return True


@target(
    b"a/**/[b-d[:digit:]]?*.\\pem\na/x/y/c1z.pem",
    b"**/[!x]*\nsome/name",
    words=(b"*", b"**/", b"[", b"]", b"[:alpha:]", b"-", b"[^"),
)
def git_patterns(data, folder):
    """A pattern, and a name on the next line. A name is a path, so it is short."""
    pattern, _, name = os.fsdecode(data).partition("\n")
    name = name[:300]
    assert git_wildmatch.matches(git_wildmatch.escape(name), name, time_limit())
    git_wildmatch.matches(pattern, name, time_limit(), ignore_case=True)
    return git_wildmatch.matches(pattern, name, time_limit())


@target(b'[attr]crypt filter=x -text\n"a b" text\n# c\n*.env crypt\n', words=(b"[attr]", b"**/", b"!"))
def git_attributes(data, folder):
    written(folder / "top/.gitattributes", data)
    return git_stand_ins._is_converted(str(folder / "top/a/b.env"), _repository(folder), time_limit())


@target(
    b"""cd tools && A=1 timeout 5s python3 -W x ./a.py `./b` | sh -c 'eval "$(./c $HOME)"'""",
    b"ssh -F conf -o 'ProxyCommand ./d' ; (sed -f x)",
    words=(b"$(", b")", b"`", b"env ", b"sh -c ", b"cd a;", b"-m "),
)
def git_command_words(data, folder):
    return git_commands.files_named.__wrapped__(os.fsdecode(data))[0]
