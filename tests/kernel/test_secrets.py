import json
import os
import stat

from support.account import CODING, SECRET, succeeded

EVERYTHING = ("--grant", "workspace_rw,subprocess,network")


def test_keys_in_the_home_directory(account):
    key = account.write(account.home / ".ssh/id_ed25519", SECRET, 0o600)
    read = f"open('{key}')"
    assert account.errno_of(read, *EVERYTHING) == "ENOENT"
    assert account.errno_of(read, "--grant", "read:~") == "ENOENT"
    assert account.errno_of(read, "--grant", "read:/") == "ENOENT"
    assert account.errno_of(read, cwd=account.home) == "ENOENT"
    assert account.errno_of(read, "--grant", "read:~/.ssh") == "OK"


def test_a_wide_grant_does_not_open_the_secrets_beneath_it(account):
    token = account.write(account.home / ".config/gh/hosts.yml", SECRET)
    other = account.write(account.home / ".config/gh/config.yml")
    plain = account.write(account.home / ".config/tool/rc")
    wide = ("--grant", "read:~/.config")
    assert account.errno_of(f"open('{plain}')", *wide) == "OK"
    assert account.errno_of(f"open('{token}')", *wide) == "ENOENT"
    assert account.errno_of(f"open('{other}')", *wide, "--grant", f"read:{other}") == "OK"
    assert account.errno_of(f"open('{token}')", *wide, "--grant", f"read:{other}") == "ENOENT"


def test_an_untracked_env_file(account):
    secret = account.write("service/.env", SECRET)
    account.write(".env.example")
    account.write("service/api.token", SECRET)
    assert succeeded(account.run(*EVERYTHING, "cat", "service/.env")) == ""
    assert account.errno_of("open('service/api.token')", *EVERYTHING) == "EACCES"
    assert account.errno_of("os.chmod('service/.env', 0o644)", *EVERYTHING) == "EROFS"
    assert account.errno_of("os.rename('service/.env', 'plain')", *EVERYTHING) == "EBUSY"
    assert account.errno_of("open('.env.example')") == "OK"
    assert succeeded(account.run("--grant", "read:service/.env", "cat", "service/.env")) == SECRET
    assert secret.read_text() == SECRET


def test_hide(account):
    for path in ("a/b/c/d/e/deep.pem", "notes/private.txt", "vault/key", "odd[1].txt"):
        account.write(path, SECRET)
    hide = [f"--hide={glob}" for glob in ("*.pem", "notes/private.*", "vault/", "odd[1].txt")]
    assert len(succeeded(account.run("grep", "-rl", SECRET)).splitlines()) == 4
    assert account.run(*hide, "--grant", "read:vault/key", "grep", "-rs", SECRET).stdout == ""
    assert account.errno_of("os.rename('notes', 'moved')", *CODING, *hide) == "EBUSY"


def test_the_environment_is_an_allowlist(account):
    caller = {"API_KEY": SECRET, "TZ": "UTC", "https_proxy": f"http://me:{SECRET}@localhost:1"}
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    seen = json.loads(succeeded(account.run_python(dump, *EVERYTHING, env=caller)))
    assert SECRET not in str(seen) and "AGENT_RUN_HOME" not in seen
    assert (seen["TZ"], seen["AGENT_RUN_ATTEMPT"]) == ("UTC", "1")
    assert seen["AGENT_RUN_ID"] == account.ps("-a")[0]["id"]
    seen = json.loads(succeeded(account.run_python(dump, "--env", "API_KEY", "--env", "A=b=c", env=caller)))
    assert (seen["API_KEY"], seen["A"]) == (SECRET, "b=c")


def test_environment_values_are_never_stored_or_shown(account):
    options = ("--env", "API_KEY", "--env", f"GIVEN={SECRET}")
    account.start_sleeper(*options, env={"API_KEY": SECRET})
    assert not [
        path for path in account.state.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]
    for form in ((), ("--json",)):
        plan = succeeded(account.run(*options, "--dry-run", *form, "true", env={"API_KEY": SECRET}))
        assert "API_KEY" in plan and SECRET not in plan


def test_other_processes_are_invisible_and_init_is_closed(account):
    neighbour = account.spawn("sleep", "60", env={"API_KEY": SECRET})
    assert SECRET in account.shell(f"cat /proc/{neighbour.pid}/environ")
    assert account.errno_of(f"open('/proc/{neighbour.pid}/environ')", *EVERYTHING) == "ENOENT"
    for name in ("environ", "mem", "fd/0", "root/etc/passwd"):
        assert account.errno_of(f"open('/proc/1/{name}').read(1)", *EVERYTHING) == "EACCES", name
    listing = succeeded(account.run("ls", "/proc")).split()
    assert [name for name in listing if name.isdigit()] == ["1", "2"]


def test_what_only_root_may_read_is_closed_to_root(account):
    assert not os.stat("/etc/shadow").st_mode & stat.S_IROTH
    assert account.errno_of("open('/etc/shadow')", *EVERYTHING) == "EACCES"
    assert account.errno_of("open('/etc/passwd')") == "OK"
