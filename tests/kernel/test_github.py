"""secret:GITHUB_TOKEN, with the real git and gh.

The caller's own proxy leads every name to one mock on loopback, so the runs use GitHub's real names.
"""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest

from support.account import succeeded, wait_until
from support.github import PASSWORD, SIGNED, STORAGE, TOKEN, GitHub, make_repositories
from support.installation import NOBODY
from support.servers import Corporate, tls_for

GRANT = ("--grant", "secret:GITHUB_TOKEN")
ENTERPRISE, ELSEWHERE = "git.example.com", "elsewhere.example.com"
PULL_REQUEST = """
    git checkout -qb topic; echo more >>app.txt; git commit -qam more; git push -qu origin topic
    gh pr create --title Title --body Body
"""


@pytest.fixture
def account(account_of):
    """Only an ordinary user, as root would take the same paths."""
    return account_of(os.geteuid() or NOBODY)


@pytest.fixture
def github(account, serve, tmp_path, needs):
    needs("gh")
    make_repositories(tmp_path)
    names = ("github.com", "*.github.com", STORAGE, ENTERPRISE, ELSEWHERE)
    tls, authority = tls_for(account.workspace, *names)
    server, corporate = serve(GitHub, tls=tls), serve(Corporate)
    server.root, server.name, server.objects, server.lfs_host = tmp_path, "github.com", {}, STORAGE
    corporate.tunnels_to = server.port
    account.write(account.home / ".gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
    own_proxy = f"http://127.0.0.1:{corporate.port}"
    account.environment |= {"GITHUB_TOKEN": TOKEN, "SSL_CERT_FILE": str(authority), "ALL_PROXY": own_proxy}
    return server


def upstream(account, url):
    profile = account.write(account.outside / "site.toml", f'[secrets.GITHUB_TOKEN]\nupstream = "{url}"')
    return ("--profile", str(profile))


def on_server(github, *words):
    return subprocess.check_output(["git", "-C", github.root / "acme/app.git", *words], text=True)


def with_the_token(github):
    """The hosts that were sent it."""
    is_token = {PASSWORD, f"Bearer {TOKEN}"}.__contains__
    return {headers["Host"] for _, headers, _ in github.seen if any(map(is_token, headers.values()))}


def test_git_clones_fetches_and_pushes_however_the_remote_is_spelled(account, backend, github):
    script = """
        git clone -q --recurse-submodules https://github.com/acme/app; cd app; cat lib/lib.txt
        head -c 3000000 /dev/urandom >large; git add large; git commit -qm large; git push -q
        for url in git@github.com:acme/app.git ssh://git@github.com/acme/app https://github.com/acme/renamed \
            "https://x-access-token:$GITHUB_TOKEN@github.com/acme/app.git"; do
            git fetch -q "$url" main 2>/dev/null; git rev-parse FETCH_HEAD
        done
        git config own.setting
    """
    own = ("GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=own.setting", "GIT_CONFIG_VALUE_0=kept")
    done = account.run_shell(
        script, *backend, *GRANT, *(f"--env={one}" for one in own), "--budget", "tokens=1"
    )
    assert succeeded(done).split() == ["lib", *[on_server(github, "rev-parse", "main").strip()] * 4, "kept"]
    assert on_server(github, "cat-file", "-s", "main:large") == "3000000\n"
    assert any(headers["Transfer-Encoding"] == "chunked" for _, headers, _ in github.seen)
    assert any(headers["Git-Protocol"] == "version=2" for _, headers, _ in github.seen)
    assert with_the_token(github) == {"github.com"} and not account.events("--type", "denied")
    settings = "".join(path.read_text() for path in account.workspace.glob("app/.git/**/config"))
    assert "url = https://github.com/acme/app" in settings and "url = git@github.com:acme/lib" in settings
    assert not any(word in settings for word in ("127.0.0.1", "http://", "placeholder"))


def test_without_the_grant_neither_gets_through(account, github):
    script = "git ls-remote https://github.com/acme/app || gh api user || echo neither"
    done = account.run_shell(script, "--grant", "network:other.example.com")
    assert succeeded(done) == "neither\n" and not github.seen


@pytest.mark.parametrize("more", [(), ("--grant", "network", "--home", "project")], ids=["alone", "network"])
def test_gh_knows_the_remote_and_opens_a_pull_request(account, backend, github, more):
    script = f"gh repo clone acme/app -- -q; cd app; {PULL_REQUEST} gh api user --jq .path; ls -A ~"
    printed = succeeded(account.run_shell(script, *backend, *GRANT, *more)).split()
    assert printed[:2] == ["https://github.com/acme/app/pull/1", "/user"] and ".config" not in printed
    (created,) = (json.loads(body) for _, _, body in github.seen if b"createPullRequest" in body)
    assert created["variables"]["input"]["headRefName"] == "topic" and on_server(
        github, "branch", "-l", "topic"
    )
    assert with_the_token(github) == {"github.com", "api.github.com"}


def test_the_workspaces_own_repository_works_whatever_rewrites_the_caller_has(account, backend, github):
    account.shell("""
        git config --global url.https://github.com/.insteadOf git@github.com:
        git config --global url.git@github.com:acme/.insteadOf acme:
        git config --global url.git@github.com:.pushInsteadOf https://github.com/
        git init -q; git remote add origin git@github.com:acme/app.git
        git config url.https://github.com/.insteadOf ssh://git@github.com/
    """)
    script = """
        git ls-remote acme:app >&2; git ls-remote ssh://git@github.com/acme/app >&2
        git pull -q origin main; git push -q https://github.com/acme/app HEAD:refs/heads/copy
    """
    done = account.run_shell(script + PULL_REQUEST, *backend, *GRANT)
    assert succeeded(done) == "https://github.com/acme/app/pull/1\n" and on_server(
        github, "branch", "-l", "copy"
    )
    assert account.shell("git config remote.origin.url; git config branch.topic.remote").split() == [
        "git@github.com:acme/app.git",
        "origin",
    ]
    assert "127.0.0.1" not in (account.workspace / ".git/config").read_text()


def test_a_remote_may_hold_a_users_name(account, backend, github):
    account.shell("""
        git init -q; git remote add origin https://ada@github.com/acme/app
        git remote add second org-1@GitHub.com:acme/app.git
    """)
    done = account.run_shell("git ls-remote origin main; git ls-remote second main", *backend, *GRANT)
    assert succeeded(done).split()[1::2] == ["refs/heads/main"] * 2


def test_the_token_never_enters_the_run(account, backend, github):
    script = """
        gh api -i user; gh auth token; env; git config -l; cat "$GH_CONFIG_DIR"/*.yml
        GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git ls-remote https://github.com/acme/app 2>&1
    """
    printed = succeeded(account.run_shell(script, *backend, *GRANT))
    assert "Echo: Basic " in printed and f"Bearer {'*' * len(TOKEN)}" in printed
    assert TOKEN not in printed and base64.b64encode(TOKEN.encode()).decode()[:12] not in printed


@pytest.mark.parametrize("more", ["network", "network:github.com"])
def test_nor_does_it_through_the_repositorys_configuration(account, github, more):
    account.shell(f"""
        git init -q; git remote add origin https://x-access-token:{TOKEN}@github.com/acme/app
        git config http.https://github.com/.extraheader 'AUTHORIZATION: {PASSWORD}'
    """)
    assert TOKEN in succeeded(account.run_shell("cat .git/config", "--grant", more))
    printed = succeeded(account.run_shell("cat .git/config", *GRANT, "--grant", more))
    assert TOKEN not in printed and PASSWORD not in printed and "https://github.com/acme/app" in printed
    succeeded(account.run_shell("git fetch -q", *GRANT, "--grant", more))


def test_with_the_whole_network_gh_and_git_follow_a_redirect_anywhere(account, backend, github):
    script = f"""
        gh api moved-to/{ELSEWHERE}/objects/archive
        git ls-remote https://github.com/moved-to/{ELSEWHERE}/acme/app 2>/dev/null || :
    """
    trust = f"--env=GIT_SSL_CAINFO={account.environment['SSL_CERT_FILE']}"
    assert succeeded(account.run_shell(script, *backend, *GRANT, trust, "--grant", "network")) == "stored"
    assert len([path for path, headers, _ in github.seen if headers["Host"] == ELSEWHERE]) == 2
    assert with_the_token(github) == {"github.com", "api.github.com"}


def test_a_restarted_run_has_it_too(account, backend, github):
    script = 'gh api user --jq .path; test "$AGENT_RUN_ATTEMPT" = 2'
    done = account.run_shell(script, *backend, *GRANT, "--restart", "on-crash", "--backoff", "0.01s")
    assert succeeded(done).split() == ["/user"] * 2


def test_the_token_follows_no_redirect_to_another_host(account, backend, github):
    script = f"""
        gh api moved-to/{STORAGE}/objects/archive; echo
        gh api moved-to/{ELSEWHERE}/objects/archive || echo " refused"; echo
        git ls-remote https://github.com/moved-to/{ELSEWHERE}/acme/app 2>/dev/null || :
    """
    done = account.run_shell(script, *backend, *GRANT)
    assert succeeded(done).startswith("stored\n") and f"Add: --grant network:{ELSEWHERE}" in done.stderr
    assert ELSEWHERE not in {headers["Host"] for _, headers, _ in github.seen}
    trust = f"--env=GIT_SSL_CAINFO={account.environment['SSL_CERT_FILE']}"
    done = account.run_shell(script, *backend, *GRANT, trust, "--grant", f"network:{ELSEWHERE}")
    assert succeeded(done).split() == ["stored", "stored"]
    assert {path for path, headers, _ in github.seen if headers["Host"] == ELSEWHERE} == {
        "/objects/archive",
        "/acme/app/info/refs?service=git-upload-pack",
    }
    assert with_the_token(github) == {"github.com", "api.github.com"}


@pytest.mark.parametrize("host", [STORAGE, "github.com"])
def test_lfs_objects_go_both_ways(account, backend, github, needs, host):
    needs("git-lfs")
    github.lfs_host = host
    script = """
        git lfs install --skip-repo >/dev/null; git clone -q git@github.com:acme/app.git; cd app
        git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo large >a.bin
        git add .; git commit -qm large; git push -q >/dev/null
        cd ..; git clone -q https://github.com/acme/app second; cat second/a.bin
    """
    trust = f"--env=GIT_SSL_CAINFO={account.environment['SSL_CERT_FILE']}"
    assert succeeded(account.run_shell(script, *backend, *GRANT, trust)) == "large\n"
    assert [*github.objects.values()] == [b"large\n"]
    logins = [headers.get_all("Authorization") for path, headers, _ in github.seen if "/objects/" in path[:9]]
    assert logins == [[SIGNED]] * 2


@pytest.mark.parametrize("path", ["", "/api/v3"])
def test_an_enterprise_server_gets_the_token_and_github_com_does_not(account, github, path):
    github.name = ENTERPRISE
    script = f"""
        git clone -q git@{ENTERPRISE}:acme/app.git; cd app; {PULL_REQUEST} gh api user --jq .path
        git ls-remote https://github.com/acme/app || gh api --hostname github.com user >&2 || echo neither
    """
    done = account.run_shell(script, *upstream(account, f"https://{ENTERPRISE}{path}"), *GRANT)
    assert succeeded(done).split() == [f"https://{ENTERPRISE}/acme/app/pull/1", "/api/v3/user", "neither"]
    assert {headers["Host"] for _, headers, _ in github.seen} == {ENTERPRISE}


def test_an_upstream_on_loopback_stands_for_github_com(account, github, serve):
    mock = serve(GitHub)
    mock.root, mock.name, url = github.root, "github.com", f"http://127.0.0.1:{mock.port}"
    script = f"git ls-remote -q {url}/acme/app >&2; git clone -q https://github.com/acme/app; cd app"
    done = account.run_shell(script + PULL_REQUEST, *upstream(account, url), *GRANT)
    assert succeeded(done) == "https://github.com/acme/app/pull/1\n" and not github.seen


@pytest.mark.parametrize("path", ["", "/repos/acme/app"])
def test_a_profile_that_names_githubs_api_opens_nothing_more(account, github, needs, path):
    needs("curl")
    script = """
        curl -fsS -H "Authorization: token $GITHUB_TOKEN" "$GITHUB_BASE_URL/issues" >&2
        git ls-remote https://github.com/acme/app || gh api user || echo neither
        curl -s https://raw.githubusercontent.com/a || :
    """
    done = account.run_shell(script, *upstream(account, f"https://api.github.com{path}"), *GRANT)
    assert succeeded(done) == "neither\n"
    assert [seen for seen, *_ in github.seen] == [f"{path}/issues"]
    assert "Add: --grant network:raw.githubusercontent.com" in done.stderr


def test_what_cannot_work_says_why(account, github, needs):
    needs("curl")
    script = "git ls-remote https://github.com/acme/app || curl -sS https://api.github.com/user || :"
    done = account.run_shell(script, *GRANT, env={"GITHUB_TOKEN": "ghp_dummy_expired"})
    assert "github.com does not accept $GITHUB_TOKEN" in done.stderr and "Username" not in done.stderr
    assert "Only git, gh and calls to $GITHUB_API_URL can use $GITHUB_TOKEN" in done.stderr


@pytest.mark.parametrize("has_own_proxy", [True, False])
def test_no_proxy_does_not_lead_git_past_the_runs_proxy(account, github, serve, has_own_proxy):
    mock = serve(GitHub)
    mock.root, mock.name = github.root, "github.com"
    # The caller's own proxy counts only if something that is granted lies beyond this host.
    options = ("--grant", "network:other.example.com") if has_own_proxy else ()
    options += (*upstream(account, f"http://127.0.0.1:{mock.port}"), *GRANT, "--grant", "network")
    script = """
        git ls-remote --get-url https://github.com/acme/renamed; echo "$no_proxy"
        case "$no_proxy $(git ls-remote --get-url https://github.com/)" in
            *github.com*github.com*) exit 1  # git would leave this machine
        esac
        git ls-remote https://github.com/acme/renamed main
    """
    url, no_proxy, _, name = succeeded(
        account.run_shell(script, *options, env={"no_proxy": "github.com"})
    ).split()
    assert name == "refs/heads/main" and ("github.com" in no_proxy) == has_own_proxy == ("127.0.0.1" in url)


def test_a_sandbox_and_a_sub_agent_have_it_too(account, backend, github):
    script = "gh api user --jq .path && git ls-remote https://github.com/acme/app main"
    account.check(f"""
        with agent_run.Sandbox(grants=["subprocess", "secret:GITHUB_TOKEN"], isolation="{backend[1]}") as box:
            assert box.exec(["sh", "-c", "{script}"]).exit_code == 0
    """)
    child = f"agent-run --grant subprocess,secret:GITHUB_TOKEN sh -c '{script}'"
    printed = succeeded(account.run_shell(child, *backend, *GRANT, "--grant", "delegate"))
    assert printed.split()[::2] == ["/user", "refs/heads/main"]


EXAMPLE = Path(__file__).parents[2] / "docs/examples/github.toml"


def example(account, more=""):
    return ("--profile", str(account.write(account.outside / "example.toml", EXAMPLE.read_text() + more)))


def mutations(github):
    documents = (json.loads(body)["query"] for path, _, body in github.seen if path.endswith("/graphql"))
    return [text for text in documents if "mutation" in text]


@pytest.mark.parametrize("site", ["github.com", pytest.param(ENTERPRISE, marks=pytest.mark.thorough)])
def test_the_example_reads_and_opens_pull_requests_and_never_deletes(account, backend, github, site):
    github.name = site
    more = f'[secrets.GITHUB_TOKEN]\nupstream = "https://{site}/api/v3"' * (site == ENTERPRISE)
    script = f"""
        gh repo clone acme/app -- -q; cd app; {PULL_REQUEST} gh api repos/acme/app >/dev/null
        git checkout -qb agent/more; git push -qu origin agent/more
        head -c 3000000 /dev/urandom >large; git add large; git commit -qm large; git push -q
        refused() {{ if "$@" >/dev/null 2>../said; then exit 9; fi; grep -Ecm1 'rule [0-9 ]*on' ../said; }}
        refused git push origin :topic
        refused git push origin HEAD:refs/heads/other :topic
        head -c 3000000 /dev/urandom >large; git commit -qam larger; refused git push origin HEAD:refs/tags/v1
        refused gh api -X DELETE repos/acme/app/git/refs/heads/topic
        refused gh api -X PATCH repos/acme/app/git/refs/heads/main -f sha=0
        refused gh api -X PUT repos/acme/app/contents/app.txt -f content=
        refused gh api graphql -f query='mutation {{ createPullRequest: deleteRef(input: {{}}) {{ a }} }}'
        refused gh api graphql -f query='query A {{ viewer {{ a }} }} mutation B {{ updateRefs {{ a }} }}'
        refused gh pr close 1
        refused gh repo delete acme/app --yes
    """
    done = account.run_shell(script, *backend, *example(account, more), "--name", "agent")
    assert succeeded(done).split() == [f"https://{site}/acme/app/pull/1", *["1"] * 10]
    assert on_server(github, "for-each-ref", "--format=%(refname:short)").split() == [
        "agent/more",
        "main",
        "topic",
    ]
    assert on_server(github, "cat-file", "-s", "agent/more:large") == "3000000\n"
    assert len(mutations(github)) == 1 and not any("/git/refs" in path for path, _, _ in github.seen)
    recorded = [(effect["name"], effect["state"]) for effect in account.ctl_json("effects", "agent")]
    assert recorded == [(name, "done") for name in ("push", "open-pull-request", "push", "push")]


def test_the_example_asks_before_each_way_of_merging(account, backend, github):
    script = """
        gh repo clone acme/app -- -q; cd app; git commit -qm more --allow-empty
        gh pr merge 1 --squash || gh pr merge 1 --squash
        gh api -X PUT repos/acme/app/pulls/1/merge || echo refused
        git push -q origin main 2>&1 | grep -q 'remote rejected.*under rule 6 on' && git push -q origin main
    """
    before = on_server(github, "rev-parse", "main")
    run = account.detach(*backend, *example(account), "--", "sh", "-ec", script)

    def answer(verb, words):
        (held,) = wait_until(lambda: account.ctl_json("effects"))
        assert words in held["detail"] and on_server(github, "rev-parse", "main") == before
        merges = len(mutations(github))
        succeeded(account.ctl(verb, held["id"]))
        return merges

    assert [answer(verb, "mutation.mergePullRequest") for verb in ("deny", "approve")] == [0, 0]
    assert answer("deny", "PUT /repos/acme/app/pulls/1/merge") == 1
    for verb in ("deny", "approve"):
        answer(verb, "update:refs/heads/main")
    succeeded(account.ctl("wait", run))
    assert on_server(github, "rev-parse", "main~") == before
    assert not any(path.endswith("/merge") for path, _, _ in github.seen)
