"""Names on a file system that ignores case and Unicode form, from the real search to the model's verdict."""

import os
import sys
import unicodedata

import pytest

from agent_run._policy.grants import parse_grants
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.host.resolve import resolve_policy
from agent_run.errors import PolicyError
from seatbelt.test_survey import Machine, moves, reads
from support.caseless import caseless

KELVIN, LONG_S, FI = "\N{KELVIN SIGN}", "\N{LATIN SMALL LETTER LONG S}", "\N{LATIN SMALL LIGATURE FI}"
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "clé") for form in ("NFC", "NFD"))
SECRETS = (".ENV", "a/.Env.Local", ".NetRC", "b/CI.TOKEN", f"c/ci.to{KELVIN}en", "É.TOKEN")
EXECUTED = (
    ".ENVRC", ".VSCode/tasks.json", f"a/.hu{LONG_S}ky/pre-commit", "SiteCustomize.py",
    ".GIT/Hooks/pre-commit", f".GIT/con{FI}g", "b/.Git", "mirror/CONFIG",
)  # fmt: skip
BARE = ("mirror/head", "mirror/Objects/file", "mirror/REFS/file")


@pytest.fixture
def mac(tmp_path):
    with caseless(tmp_path.resolve()) as directory:
        yield Machine(directory)


def writes(sandbox, path):
    return sandbox.allows("file-write-data", path=str(path))


def in_workspace(mac, names):
    return [mac.make(f"home/project/{name}") for name in names]


def test_secrets_and_executed_files_are_found_in_any_spelling(mac):
    secrets, executed, _ = (in_workspace(mac, names) for names in (SECRETS, EXECUTED, BARE))
    plain = in_workspace(mac, (".ENVY", "TOKEN", ".GITIGNORE"))
    sandbox = mac.sandbox("workspace_rw")
    assert [path for path in secrets if reads(sandbox, path)] == []
    assert [path for path in executed if writes(sandbox, path) or moves(sandbox, path)] == []
    assert not moves(sandbox, mac.workspace / ".GIT")
    assert all(reads(sandbox, path) and writes(sandbox, path) for path in plain)


@pytest.mark.skipif(sys.platform == "darwin", reason="it needs a file system that minds case")
def test_where_case_counts_another_spelling_is_another_file(tmp_path):
    linux = Machine(tmp_path.resolve())
    others = in_workspace(
        linux, (".ENV", "CI.TOKEN", ".ENVRC", ".GIT/hooks/x", "KEY.PEM", *BARE, "mirror/config")
    )
    secrets = in_workspace(linux, (".env", "key.pem"))
    sandbox = linux.sandbox("workspace_rw", hide=["*.pem"])
    assert all(reads(sandbox, path) and writes(sandbox, path) for path in others)
    assert not any(reads(sandbox, path) for path in secrets)
    assert [trace(str(path))[0] for path in others] == list(map(str, others))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("*.pem", "deep/KEY.PEM"),
        ("Data/PRIVATE", "data/private/file"),
        (COMPOSED, DECOMPOSED),
        (f"{DECOMPOSED.upper()}*", f"{COMPOSED}s"),
        ("[x]", "[X]"),
    ],
)
def test_a_pattern_hides_any_spelling(mac, pattern, name):
    (path,) = in_workspace(mac, [name])
    assert reads(mac.sandbox(), path) and not reads(mac.sandbox(hide=[pattern]), path)


def test_credential_stores_and_the_state_are_hidden_as_they_are_listed(mac):
    secret, other = mac.make("home/.Config/GH/hosts.yml"), mac.make("home/.Config/tool")
    state = mac.make("STATE/token.key")
    sandbox = mac.sandbox(f"read:{mac.home}/.Config", f"read:{mac.directory}", HOME=f"{mac.directory}/HOME")
    assert reads(sandbox, other) and not reads(sandbox, secret) and not reads(sandbox, state)


def test_what_the_host_executes_from_the_home_is_protected_as_it_is_listed(mac):
    job, other = mac.make("home/library/launchagents/job.plist"), mac.make("home/library/other")
    sandbox = mac.sandbox(f"write:{mac.home}/library")
    assert writes(sandbox, other) and not writes(sandbox, job)
    assert not reads(mac.sandbox(f"read:{mac.home}"), other)


def test_what_was_typed_in_another_spelling_is_resolved_to_the_listed_one(mac):
    granted = mac.make(f"home/{DECOMPOSED}/File")
    os.symlink("../HOME", mac.directory / "home/Link")
    typed = f"{mac.directory}/Home/LINK/{COMPOSED.upper()}/file"
    flags = {"grants": tuple(parse_grants(f"read:{typed}")), "workspace": "../Project"}
    policy = resolve_policy(flags, None, ["true"], f"{mac.directory}/HOME/PROJECT")
    assert (policy.workspace, policy.cwd) == (str(mac.workspace),) * 2
    assert policy.granted("read") == [str(granted)]
    assert trace(f"{mac.directory}/HOME/Absent")[0] == f"{mac.home}/Absent"


def test_the_state_cannot_be_granted_in_another_spelling(mac):
    mac.make("State/token.key")
    with pytest.raises(PolicyError, match="the launcher's state"):
        mac.sandbox(f"read:{mac.directory}/State")


@pytest.mark.parametrize(
    "name", [".ENVRC", ".git/Hooks", f".git/hoo{KELVIN}{LONG_S}", f".git/con{FI}g", ".Env"]
)
def test_a_guarded_name_that_the_host_removes_cannot_be_made_in_another_spelling(tmp_path, name):
    """The model minds case, so this does not rest on how Seatbelt compares a name that is not there."""
    mac = Machine(tmp_path.resolve())
    in_workspace(mac, (".envrc", ".env", ".git/hooks/pre-commit", ".git/config"))
    sandbox = mac.sandbox("workspace_rw")
    assert not sandbox.allows("file-write-create", path=f"{mac.workspace}/{name}")
    for free in (f"src/{name}", f"{name}.txt"):
        assert sandbox.allows("file-write-create", path=f"{mac.workspace}/{free}")


def test_a_credential_store_that_is_made_later_is_closed_already(tmp_path):
    mac = Machine(tmp_path.resolve())
    other = mac.make("home/.config/tool")
    sandbox = mac.sandbox(f"read:{mac.home}/.config")
    assert reads(sandbox, other) and not reads(sandbox, mac.home / ".config/gh/hosts.yml")
