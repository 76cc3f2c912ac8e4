import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._cli import flags
from agent_run._cli.run import parser
from agent_run._policy.grants import parse_grants
from agent_run._policy.options import PROFILE_KEYS, parse_options
from agent_run._policy.profile import MAX_PROFILE_BYTES, parse_profile
from agent_run._policy.values import parse_duration, parse_memory
from agent_run._sandbox.host.profiles import load_profile
from agent_run.errors import LaunchError, PolicyError

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
PROFILE = 'grants = ["Workspace-RW, subprocess"]\nmax-restarts = 2\ntimeout = 90\nname = "café"\n'


@pytest.mark.parametrize("text", ["2g", "2G", "2GB", "2 GiB", " 2gib ", "2048M", "2.0g", 2 << 30])
def test_sizes(text):
    assert parse_memory(text, "--memory") == 2 << 30


@pytest.mark.parametrize(
    "text", [90, 90.0, "90", "90s", "1m30s", "1m 30s", "1.5m", "1 min 30 sec", "90000MS"]
)
def test_durations(text):
    assert parse_duration(text, "--timeout") == 90


@pytest.mark.parametrize(
    "text", ["", "1m30", "1,5m", "1:30", "-1", "nan", "inf", "1e3", "0", "9999w", True, []]
)
def test_durations_that_would_need_a_guess(text):
    with pytest.raises(PolicyError, match="--timeout"):
        parse_duration(text, "--timeout")


@pytest.mark.parametrize("text", ["512", "2,5G", "2 gigs", "G", "-1G", "1e9"])
def test_sizes_that_would_need_a_guess(text):
    with pytest.raises(PolicyError, match="--memory"):
        parse_memory(text, "--memory")


def test_commas_separate_grants_but_not_paths():
    assert list(map(str, parse_grants("NETWORK,read:/a,b:c"))) == ["network", "read:/a,b:c"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_profiles_as_editors_save_them(encoding, newline):
    read = parse_profile(PROFILE.replace("\n", newline).encode(encoding)).settings
    assert list(map(str, read["grants"])) == ["workspace_rw", "subprocess"]
    assert (read["max_restarts"], read["timeout"], read["name"]) == (2, 90, "café")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'grant = ["network"]', "Did you mean grants"),
        (b'extend = "coding"', "Did you mean extends"),
        (b"timeout = 10m", "not valid TOML.*line 1"),
        (b'\nname = "caf\xe9"', "line 2 is not UTF-8"),
        (b"version = 2\nnew_key = 1", "upgrade"),
        (b'strict = "false"', "true or false"),
        (b"grants = [1]", "not text"),
        (b"a = " + b"[" * 5000, "nests too deeply"),
        (b"#" * (MAX_PROFILE_BYTES + 1), "64 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_profiles_name_the_cause(data, message):
    with pytest.raises(PolicyError, match=message):
        parse_profile(data)


def test_an_empty_list_allows_nothing():
    assert parse_profile(b"grants = []").settings["grants"] == ()


def test_grants_add_up_and_the_last_setting_wins(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "readonly"\ntimeout = 1\nstrict = true\nenv = {A = "1"}')
    (tmp_path / "top.toml").write_text(
        'extends = "base.toml"\ntimeout = 2\nstrict = false\ngrants = "network"'
    )
    read = load_profile(str(tmp_path / "top.toml"), "/").settings
    assert list(map(str, read["grants"])) == ["subprocess", "network"]
    assert (read["timeout"], read["strict"], read["env"]) == (2, False, (("A", "1"),))


def test_a_bare_name_never_means_a_file_in_the_workspace(tmp_path):
    for name in ("readonly", "readonly.toml"):
        (tmp_path / name).write_text('grants = ["network"]')
    assert list(map(str, load_profile("readonly", str(tmp_path)).settings["grants"])) == ["subprocess"]


values = st.recursive(
    st.text(max_size=12) | st.integers() | st.floats() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@seeded
@given(st.sampled_from(PROFILE_KEYS), values)
def test_any_value_is_taken_or_refused_in_one_line(key, value):
    try:
        assert parse_options({key: value})[key] is not None
    except LaunchError as error:
        assert str(error).isprintable()


words = st.sampled_from(
    [option.flag for option in flags.FLAGS.values()]
    + ["--", "-", "-x", "--name=a", "--name=", "--grant=b=c", "--strict=1", "--=", "", "a", "b", "c", "d"] * 2
)


@seeded
@given(st.lists(words, max_size=6))
def test_the_quick_parser_agrees_with_click_or_stands_aside(line):
    line = [*line, "--", "cmd", "--grant"]
    if quick := flags.quick_parse(line):
        assert quick == parser.parse(line)


def test_the_quick_parser_takes_the_usual_line():
    line = ["--grant", "a", "--grant=b", "--detach", "ls", "-l"]
    assert flags.quick_parse(line) == ({"grants": ("a", "b"), "detach": True}, ["ls", "-l"])
