"""agent-ctl learn: trace a real job, learn, and pass under the learnt profile."""

import io
import json
import shutil
import tomllib
import zipfile

import pip
import pytest

from support.account import SECRET, refusal, succeeded, wait_until
from support.servers import Web


@pytest.fixture(params=["namespaces", "landlock"])
def isolation(request):
    return ("--isolation", request.param)


def learn(account, *runs):
    """Saves the profile where a newcomer would, and returns its grants."""
    account.shell(f"agent-ctl learn {' '.join(runs)} > job.toml")
    return set(tomllib.loads((account.workspace / "job.toml").read_text())["grants"])


def learn_until_it_passes(account, first_options, *command, rounds=3):
    """The loop of docs/learn.md. Returns the grants with which the job passed."""
    assert account.run("--trace", "--name", "job", *first_options, "--", *command).returncode not in (0, 125)
    for _ in range(rounds):
        grants = learn(account, "job")
        hosts = {grant for grant in grants if grant.startswith("network")} - {"network:no-host.invalid"}
        assert all(host.startswith("network:localhost:") for host in hosts), "no test may leave this machine"
        done = account.run("--trace", "--name", "job", "--profile", "job.toml", "--", *command)
        if done.returncode == 0:
            return grants
    pytest.fail(done.stdout + done.stderr + (account.workspace / "job.toml").read_text())


def can(account, statement):
    return account.errno_of(statement, "--profile", "job.toml") == "OK"


def fetching(port):
    return f"import urllib.request; urllib.request.urlopen('http://localhost:{port}/')"


class Index(Web):
    """A package index with one wheel."""

    def reply(self):
        if not self.path.endswith(".whl"):
            page = b'<!DOCTYPE html><a href="/greeting-1.0-py3-none-any.whl">greeting</a>'
            return self.send(page, **{"Content-Type": "text/html"})
        with zipfile.ZipFile(wheel := io.BytesIO(), "w") as files:
            files.writestr("greeting.py", "TEXT = 'hello'\n")
            files.writestr(
                "greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n"
            )
            files.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            files.writestr("greeting-1.0.dist-info/RECORD", "")
        self.send(wheel.getvalue())


def test_pip_installs_from_a_local_index(user, isolation, serve):
    index, other = serve(Index), serve(Web)
    user.shell("python -m venv --without-pip .venv")
    (packages,) = user.workspace.glob(".venv/lib/*/site-packages")
    shutil.copytree(pip.__path__[0], packages / "pip")  # far quicker than installing it
    user.own()
    options = f"--disable-pip-version-check --retries 0 -i http://localhost:{index.port}/simple"
    install = f".venv/bin/python -m pip install {options} greeting"

    grants = learn_until_it_passes(user, ("--profile", "readonly", *isolation), *install.split())

    assert grants - {"subprocess"} == {"workspace_rw", f"network:localhost:{index.port}"}
    assert user.shell(".venv/bin/python -c 'import greeting; print(greeting.TEXT)'") == "hello\n"
    assert can(user, fetching(index.port))
    assert user.run_python(fetching(other.port), "--profile", "job.toml").returncode == 1 and not other.seen


def test_npm_builds_with_a_shared_theme(user, isolation, needs):
    needs("npm")
    theme = user.outside / "theme"
    for name in "abcdef":
        user.write(theme / f"{name}.css", name)
    user.write(user.outside / "drafts/plan.txt", SECRET)
    user.write("package.json", json.dumps({"name": "site", "scripts": {"build": "node build.js"}}))
    user.write(
        "build.js",
        f"""
        const fs = require("fs"), theme = {json.dumps(str(theme))};
        const css = fs.readdirSync(theme).map(name => fs.readFileSync(theme + "/" + name)).join("");
        fs.mkdirSync("dist", {{recursive: true}});
        fs.writeFileSync("dist/site.css", css);
        """,
    )
    build = ("npm", "--offline", "--no-update-notifier", "run", "build")

    grants = learn_until_it_passes(user, isolation, *build)

    assert grants == {"subprocess", "workspace_rw", f"read:{theme}"}
    assert (user.workspace / "dist/site.css").read_text() == "abcdef"
    assert can(user, f"open('{theme}/a.css')")
    assert not can(user, f"open('{theme}/a.css', 'a')")
    assert not can(user, f"open('{user.outside}/drafts/plan.txt')")


def test_pytest_reads_outside_the_workspace(user, isolation):
    samples = user.home / "samples"
    for number in range(8):
        user.write(samples / f"{number}.txt", str(number))
    rates, payroll = (user.write(user.outside / name, "1") for name in ("rates.csv", "payroll.csv"))
    key = user.write(user.home / ".ssh/id_ed25519", SECRET)
    user.write(
        "test_data.py",
        f"""
        import contextlib, pathlib, pytest

        @pytest.mark.parametrize("number", range(8))
        def test_sample(number):
            assert pathlib.Path("{samples}", f"{{number}}.txt").read_text() == str(number)

        def test_rates():
            with contextlib.suppress(OSError):
                open("{key}").close()
            assert open("{rates}").read() == "1"
        """,
    )

    grants = learn_until_it_passes(user, ("--profile", "coding", *isolation), "pytest", "-q", rounds=1)

    assert grants - {"workspace_rw"} == {f"read:{samples}", f"read:{rates}"}
    assert f'# "read:{key}",  # WARNING' in (user.workspace / "job.toml").read_text()
    assert can(user, f"open('{rates}')")
    assert not can(user, f"open('{payroll}')") and not can(user, f"open('{key}')")
    assert learn(user, "job") == grants  # from the run that passed


def test_a_run_with_too_much_is_narrowed(me, isolation, serve):
    used, spare = serve(Web), serve(Web)
    source = me.write(me.outside / "in/a.txt", "a")
    me.write(me.outside / "out/old.txt")
    job = f"{fetching(used.port)}; open('{me.outside}/out/new.txt', 'w').write(open('{source}').read())"
    hosts = [f"network:localhost:{server.port}" for server in (used, spare)]
    wide = ("--profile", "coding", "--grant", ",".join(["delegate", *hosts, f"write:{me.outside}"]))
    succeeded(me.run_python(job, "--trace", "--name", "job", "--timeout", "90", *wide, *isolation))

    assert learn(me, "job") == {hosts[0], f"read:{source}", f"write:{me.outside}/out"}

    report = me.ctl_json("learn", "job")
    unused = {line["grant"] for line in report["unused"] if line["why"] == "unused"}
    assert unused == {"workspace_rw", "subprocess", "delegate", hosts[1]}
    assert tomllib.loads(report["profile"])["timeout"] == "1m30s"
    (me.outside / "out/new.txt").unlink()
    succeeded(me.run_python(job, "--profile", "job.toml"))
    assert (me.outside / "out/new.txt").read_text() == "a"


def test_what_was_reached_through_links_still_is(me, isolation):
    data = me.outside / "data"
    for name in ("data/libs/a", "data/v2/spare", "data/listed/b", "private/c"):
        me.write(me.outside / name)
    links = {"current": "v2", "v2/lib": "../libs", "tool": "/bin/true", "listed/away": "../../private"}
    for link, target in links.items():
        (data / link).symlink_to(target)
    job = ("--", "sh", "-ec", f"cat {data}/current/lib/a; {data}/tool; ls -l {data}/listed; :")
    options = ("--grant", f"subprocess,read:{data}", *isolation)
    for _ in range(2):  # the second round learns from a run that had only what the first one left
        succeeded(me.run("--trace", "--name", "job", *options, *job))
        assert learn(me, "job") == {
            "subprocess", *(f"read:{data}/{name}" for name in ("current/lib/a", "tool", "listed"))
        }  # fmt: skip
        options = ("--profile", "job.toml")


def test_mkdir_and_mv_do_not_open_the_folder_above(me, isolation):
    top = me.outside / "top"
    for name in ("out/old", "in/file", "spare/file"):
        me.write(top / name)
    traced = ("--trace", "--name", "job", *isolation, "--grant")
    succeeded(me.run(*traced, f"write:{top}", "--", "mkdir", "-p", f"{top}/out/new/deep"))
    assert learn(me, "job") == {f"write:{top}/out"}
    move = ("--", "mv", f"{top}/in/file", f"{top}/out/")
    assert me.run(*traced, f"write:{top}/in", *move).returncode == 1
    assert learn(me, "job") == {f"write:{top}/in", f"write:{top}/out"}
    succeeded(me.run("--profile", "job.toml", *move))


def test_names_stay_text_and_open_nothing_beside_them(me):
    names = ['"', "two\nlines", "\x1b[2J", "#", "$HOME", "~", "*", "[a]", "a ", "a,network", "\\xff"]
    files = [me.write(me.home / str(number) / name) for number, name in enumerate([*names, "\udcff"])]
    others = [me.write(file.with_name("a")) for file in files]
    job = "import os; print(*(int(os.path.exists(path)) for path in {}), sep='')"
    traced = ("--trace", "--name", "job", "--isolation", "namespaces")
    succeeded(me.run_python(job.format([*map(str, files)]), *traced))

    assert learn(me, "job") == {f"read:{file}" for file in files[:-1]}

    seen = succeeded(me.run_python(job.format([*map(str, files + others)]), "--profile", "job.toml"))
    assert seen.strip() == "1" * len(names) + "0" + "0" * len(others)


def test_a_host_that_a_person_refused_is_not_granted(me, serve):
    hosts = [f"localhost:{serve(Web).port}" for _ in range(2)]
    job = "; ".join(f"curl -s --noproxy '' http://{host}/" for host in hosts)
    run = me.detach("--grant", "subprocess,network:@ask", "--", "sh", "-c", job)
    for verb, host in zip(("allow", "refuse"), hosts, strict=True):
        wait_until(
            lambda host=host: host.partition(":")[2] in json.dumps(me.ctl_json("status")["awaiting_hosts"])
        )
        succeeded(me.ctl(verb, run, f"network:{host}"))
    me.ctl("wait", run)
    assert learn(me, run) == {"subprocess", f"network:{hosts[0]}"}
    assert "a person refused" in (me.workspace / "job.toml").read_text()


def test_a_sub_agent_keeps_what_it_was_given(me):
    job = "from agent_run import guest; guest.delegate(['true'], grants=['subprocess']).wait()"
    succeeded(me.run_python(job, "--trace", "--name", "job", "--profile", "coding", "--grant", "delegate"))
    assert learn(me, "job") == {"delegate", "subprocess"}


def test_no_value_is_printed_and_a_dummy_key_does_not_become_the_real_one(me):
    options = ("--env", "MODE=private-mode", "--env", "SERVICE_TOKEN=dummy", "--name", "job")
    succeeded(me.run(*options, "--", "true"))
    text = succeeded(me.ctl("learn", "job", env={"SERVICE_TOKEN": SECRET}))
    assert tomllib.loads(text)["env"] == ["MODE"]
    assert "Set MODE again" in text
    assert "SERVICE_TOKEN" in text and SECRET not in text and "private-mode" not in text


def test_live_unknown_and_forgotten_runs(me):
    _, run = me.start_sleeper("--profile", "coding")
    done = me.ctl("learn", run["id"])
    assert tomllib.loads(succeeded(done))["grants"] == ["workspace_rw", "subprocess"]
    assert "is still live" in done.stderr
    assert "there is no run 'nothing'" in refusal(me.ctl("learn", run["id"], "nothing"))
    succeeded(me.ctl("kill", run["id"]))
    succeeded(me.ctl("gc", "--older-than", "0"))
    done = me.ctl("learn", run["id"])
    assert "there is no run" in refusal(done) and not done.stdout
