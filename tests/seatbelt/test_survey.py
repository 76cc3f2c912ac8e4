"""From files laid out as on a Mac to what the profile decides about them."""

import contextlib
import fcntl
import os
import socket

import pytest

import agent_run
from agent_run._sandbox.seatbelt import survey
from agent_run.errors import PolicyError, Unenforceable
from seatbelt.plans import confined, surveyed


class Machine:
    def __init__(self, directory):
        self.directory, self.home = directory, directory / "home"
        self.workspace = self.make("home/project/main.py").parent

    def make(self, name):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("dummy")
        return path

    def sandbox(self, *grants, workspace=None, **more):
        return confined(surveyed(self.directory, workspace or self.workspace, grants, **more))


@pytest.fixture
def mac(tmp_path):
    return Machine(tmp_path.resolve())


def reads(sandbox, path):
    return sandbox.allows("file-read-data", path=str(path))


def moves(sandbox, path):
    return sandbox.allows("file-write-unlink", path=str(path))


def test_a_readable_home_leaves_out_library(mac):
    notes, settings = mac.make("home/code/notes"), mac.make("home/Library/Application Support/app/rc")
    sandbox = mac.sandbox(workspace=mac.home)
    assert reads(sandbox, notes) and reads(sandbox, mac.home)
    assert not reads(sandbox, settings)


@pytest.mark.parametrize("store", ["Keychains", "Application Support/Google/Chrome", "Cookies"])
def test_a_credential_store_needs_a_grant_of_its_own(mac, store):
    secret, other = mac.make(f"home/Library/{store}/file"), mac.make("home/Library/Fonts/font")
    sandbox = mac.sandbox(f"read:{mac.home}/Library")
    assert reads(sandbox, other) and not reads(sandbox, secret)
    assert reads(mac.sandbox(f"read:{secret.parent}"), secret)


def test_launch_agents_are_protected_in_a_writable_library(mac):
    agents = mac.make("home/Library/LaunchAgents/job.plist").parent
    sandbox = mac.sandbox(f"write:{mac.home}/Library")
    assert sandbox.allows("file-write-create", path=f"{mac.home}/Library/new")
    assert not sandbox.allows("file-write-create", path=f"{agents}/new") and not moves(sandbox, agents)


def test_the_active_xcode_is_shown_whole_and_its_neighbours_are_not(mac):
    tool = mac.make("Applications/Xcode-beta.app/Contents/Developer/usr/bin/cc")
    framework = mac.make("Applications/Xcode-beta.app/Contents/SharedFrameworks/library")
    other = mac.make("Applications/Other.app/file")
    sandbox = mac.sandbox(env=[("DEVELOPER_DIR", str(tool.parents[2]))])
    assert sandbox.allows("process-exec", path=str(tool)) and reads(sandbox, framework)
    assert not reads(sandbox, other) and not reads(mac.sandbox(), tool)


def test_a_framework_python_on_the_path_can_start(mac):
    mac.make("home/Python.framework/3.13/lib/python3.13/os.py")
    program = mac.make("home/Python.framework/3.13/bin/python3")
    parts = [mac.make(f"home/Python.framework/3.13/{name}") for name in ("Python", "Resources/Python.app/x")]
    sandbox = mac.sandbox(PATH=str(program.parent))
    assert all(reads(sandbox, path) for path in (program, *parts))


def test_what_is_hidden_cannot_be_read_or_moved_but_git_can_stat_it(mac):
    key, other = mac.make("home/project/a/b/server.key"), mac.make("home/project/a/b/readme")
    sandbox = mac.sandbox("workspace_rw", hide=["*.key"])
    assert reads(sandbox, other) and moves(sandbox, other)
    assert not reads(sandbox, key) and sandbox.allows("file-read-metadata", path=str(key))
    assert not any(moves(sandbox, path) for path in (key, *key.parents))


@pytest.mark.parametrize("name", ["run/deep/s", ".git/fsmonitor--daemon.ipc"])
def test_a_hosts_socket_cannot_be_moved_to_where_connecting_is_allowed(mac, name):
    path = mac.workspace / name
    path.parent.mkdir(parents=True)
    assert moves(mac.sandbox("workspace_rw"), path)
    with contextlib.chdir(path.parent), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path.name)
    sandbox = mac.sandbox("workspace_rw")
    assert not any(moves(sandbox, step) for step in (path, *path.parents))
    assert not sandbox.allows("file-link", path=str(path))
    granted = mac.sandbox("workspace_rw", f"socket:{path}")
    assert granted.allows("network-outbound", protocol="unix", path=str(path))


def test_a_run_reads_the_launcher_and_cannot_change_the_fragments(mac):
    fragments = survey.data_directory("seatbelt")
    assert reads(mac.sandbox(), os.path.realpath(agent_run.__file__))
    with pytest.raises(PolicyError, match="the launcher's own installation"):
        mac.sandbox(f"write:{os.path.realpath(fragments)}")
    with pytest.raises(PolicyError, match="must read the launcher's code"):
        mac.sandbox(hide=[fragments])


def test_a_missing_fragment_refuses_the_launch(mac, monkeypatch):
    monkeypatch.setattr(survey, "data_directory", lambda _: str(mac.directory))
    with pytest.raises(Unenforceable, match=r"base\.sbpl cannot be read.*Reinstall"):
        survey.fragments.__wrapped__()


@pytest.fixture
def second_name(mac, monkeypatch):
    """A stand-in for F_GETPATH, by which `HOME` is another spelling of `home`."""
    secret = mac.make("home/.config/gh/hosts.yml")
    other = mac.make("HOME/.config/gh/hosts.yml").parents[2]
    opened, real_open = {}, os.open

    def note(path, *arguments, **more):
        opened[descriptor := real_open(path, *arguments, **more)] = str(path)
        return descriptor

    def get_path(descriptor, request, buffer):
        return os.fsencode(opened[descriptor].replace("/HOME", "/home")) + buffer

    monkeypatch.setattr(os, "open", note)
    monkeypatch.setattr(fcntl, "F_GETPATH", 50, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", get_path)
    return other, secret


def test_another_spelling_of_a_path_cannot_get_round_a_guard(mac, second_name):
    other, secret = second_name
    with pytest.raises(PolicyError, match=f"another spelling.*Write: {mac.home}/.config$"):
        mac.sandbox(f"read:{other}/.config")
    sandbox = mac.sandbox(f"read:{mac.home}/.config", HOME=str(other))
    assert reads(sandbox, mac.home / ".config/tool") and not reads(sandbox, secret)
