"""What the administrator's policy denies, and how its file is read."""

import pytest

from agent_run._policy import admin_policy
from agent_run._policy.grants import parse_grants
from agent_run.errors import PolicyError


def parse(content):
    return admin_policy.parse("policy.toml", content, lambda path: path)


@pytest.mark.parametrize(
    ("denied", "refused", "allowed"),
    [
        ("network", ["network"], ["network:example.com", "network:@public", "network:@ask"]),
        ("network:@public", ["network", "network:@public"], ["network:example.com"]),
        (
            "network:api.example.com",
            ["network", "network:@public", "network:*.example.com", "network:API.example.com:8443"],
            ["network:example.com", "network:@ask"],
        ),
        ("network:example.com:22", ["network:example.com:22"], ["network:example.com"]),
        ("network:*.example.com", ["network:a.b.example.com"], ["network:example.org"]),
        (
            "write:/srv/data",
            ["write:/srv", "write:/srv/data/x", "workspace_rw"],
            ["read:/srv", "write:/srv/database"],
        ),
        ("read:/opt/keys", ["read:/opt", "write:/opt/keys/a"], ["read:/opt/other", "workspace_rw"]),
        ("secret", ["secret:A"], ["subprocess"]),
        ("secret:A", ["secret:A"], ["secret:B"]),
        ("socket", ["socket:/run/docker.sock"], ["read:/run"]),
        ("subprocess, delegate", ["delegate", "subprocess"], ["network"]),
    ],
)
def test_a_grant_is_refused_if_it_gives_any_of_what_is_denied(denied, refused, allowed):
    ceiling = parse(f'# "{denied}"\ndeny_grants = [\n"{denied}"]'.encode())
    for text in refused:
        with pytest.raises(PolicyError, match=r"policy\.toml, line 3"):
            admin_policy.check_grants(ceiling, "/srv/data/project", parse_grants(text))
    for text in allowed:
        admin_policy.check_grants(ceiling, "/srv/data/project", parse_grants(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_means_the_same(encoding):
    ceiling = parse('version = 1\r\nmax-memory = "2G"\r\ndeny_grants = "Network"\r\n'.encode(encoding))
    assert ceiling.maxima == {"memory": 2 << 30} and [str(one) for _, one in ceiling.denied] == ["network"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max_timout = 5", "line 2: .*Did you mean max_timeout"),
        ('deny_grants = ["netwrk"]', "line 2: .*Did you mean network"),
        ('deny_grants = ["write:srv"]', "line 2: .*relative"),
        ("max_pids = 0", "line 2: .*max_pids"),
        ("max_cpus = ", "line 2"),
        ("version = 2", "upgrade"),
    ],
)
def test_a_mistake_is_named(line, expected):
    with pytest.raises(PolicyError, match=expected):
        parse(f"strict = true\n{line}\n".encode())
