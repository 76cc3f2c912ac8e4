"""What says what a run may do: profiles, the administrator's policy, tokens and a sub-agent's options."""

import base64
from pathlib import Path

import msgspec

from agent_run._policy import (  # noqa: F401  (some are imported late, and would then not be traced for coverage)
    admin_policy,
    budgets,
    caveats,
    homes,
    startup,
    token_rules,
)
from agent_run._policy.options import build_policy, parse_options
from agent_run._policy.profile import parse_profile
from agent_run._policy.snapshots.skips import Skips
from agent_run._sandbox.host import token_file
from agent_run._sandbox.host.files import real_path
from agent_run._sandbox.host.hide_patterns import match_hide_patterns
from agent_run._state import tokens
from agent_run._supervisor.guest_socket.requests import Delegate
from agent_run.errors import PolicyError
from unit.fuzz.target import target, written

RELEASED = Path(__file__).parents[3] / "compatibility/samples/759fade"
_WORDS = (b"a.", b".", b"[", b"]", b"**/", b"*", b",", b"'''", b"read:", b"~", b"${", b"network:", b"a/")
_TABLES = b"""entrypoint = "tool --flag 'a b'"
budget = {tokens = "1,500k", usd = 2.5, errors = "5/1m"}
snapshot_skip = ["build/**/*.o"]
[home_files]
".config/a.json" = '{"b": ${PWD:quoted}}'
".b" = "c"
[[credentials]]
secret = "KEY"
env = ["A=${KEY}"]
[prices."m-*"]
input = 1
output = 2.5
[secrets.KEY]
upstream = "https://api.example.com/v1"
header = "x-key: {}"
[[secrets.KEY.rules]]
method = ["GET"]
path = "/a/*/**"
action = "allow"
"""


def _use(settings, folder):
    """As far as a launch takes the paths and patterns."""
    (folder / "tree/a/b").mkdir(parents=True, exist_ok=True)
    policy, tree = build_policy(settings | {"credentials": ()}, ("true",), cwd="/"), str(folder / "tree")
    # The others would search the machine.
    match_hide_patterns([one for one in policy.hide if one[0] != "/" and ".." not in one], tree)
    Skips(settings.get("snapshot_skip", ()), [tree]).why(f"{tree}/a/b", True, lambda _: False)
    for path in (policy.workspace, *(grant.path for grant in policy.grants if grant.path)):
        real_path(path, tree)
    return True


@target((RELEASED / "profile/every-key.toml").read_bytes(), _TABLES, words=_WORDS, refusals=(PolicyError,))
def profiles(data, folder):
    return _use(parse_profile(data).settings, folder)


@target(
    b'deny_grants = ["socket", "network:*.example.com", "write:/srv"]\nhide = ["*.pem"]\nstrict = true\n'
    b'max_timeout = "8h"\nmax-memory = "16G"\nmax_cpus = 1.5\n',
    words=_WORDS,
    refusals=(PolicyError,),
)
def administrators_policy(data, folder):
    ceiling = admin_policy.parse("policy.toml", data, lambda path: real_path(path, "/"))
    for text, _ in ceiling.denied[:3]:
        ceiling.refusal("it is denied", "deny_grants", text, fix="Leave it out")
    asked = parse_options({"grants": ["workspace_rw", "network:example.org"], "timeout": 9})
    return admin_policy.applied(ceiling, build_policy(asked, ("true",), cwd="/project"))


@target(
    b'{"grants":["subprocess,read:a/b"],"workspace":"a","hide":["a/**/*.pem"],"env":{"A":"b"},"timeout":"1h30m",'
    b'"memory":"1.5GiB","pids":9,"budget":{"usd":2.5},"home":"project","entrypoint":"tool --flag",'
    b'"secrets":{"KEY":{"rules":[{"model":"m-*","action":"deny"}]}}}',
    words=_WORDS,
    refusals=(PolicyError,),
)
def sub_agent_options(data, folder):
    try:
        request = msgspec.json.decode(b'{"command":[],"options":%s}' % data, type=Delegate)
    except (ValueError, msgspec.DecodeError, RecursionError):  # the guest socket refuses it
        return False
    return _use(parse_options(request.options), folder)


@target(
    b'{"grants":["read:/a","network:*.example.com"],"workspace":"/a","expires":2e9,"tenant":"t","publish":[80],'
    b'"budget":["usd=2"],"prices":[{"model":"m","input":1,"output":2,"cache_read":1,"cache_write":1}],"home":"h"}\n'
    b'{"grants":["read:/a/b"],"timeout":5,"rules":{"KEY":[{"path":"/a","action":"deny"}]},'
    b'"upstreams":{"KEY":"https://example.com"}}',
    words=_WORDS,
    refusals=(PolicyError,),
)
def token_caveats(data, folder):
    """Whoever holds a token can add any caveat."""
    return caveats.read_caveats(data.split(b"\n")[: tokens.MAX_CAVEATS])


_TOKEN = (RELEASED / "tokens/narrowed.token").read_bytes().strip()


@target(_TOKEN, base64.urlsafe_b64decode(_TOKEN + b"=="), refusals=(PolicyError,))
def token_files(data, folder):
    if data.startswith(b"\2"):  # so that changes reach beneath the base64
        data = base64.urlsafe_b64encode(data)
    return tokens.open_token(None, token_file.read(written(folder / "token", data)))
