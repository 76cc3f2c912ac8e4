"""Profiles, the administrator's policy and tokens, as editors, chats and web pages leave them."""

from pathlib import Path

import pytest

from agent_run._policy import admin_policy
from agent_run._policy.profile import parse_profile
from agent_run._sandbox.host import token_file
from agent_run._sandbox.host.profiles import load_profile
from agent_run._state import tokens
from agent_run.errors import PolicyError

ROOT = Path(__file__).parents[2]
POLICY = '# Café\ndeny_grants = ["network", "write:/srv/données"]\nhide = ["*.pem"]\nmax_timeout = "8h"\n'
SAVED = {
    "with a BOM": lambda text: text.encode("utf-8-sig"),
    "by PowerShell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "as big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "as UTF-16 with no BOM": lambda text: text.encode("utf-16-le"),
    "with no last newline": lambda text: text.rstrip().encode(),
    "with blanks at the end": lambda text: (text + " \t\n\n").encode(),
}


def ceiling(data):
    found = admin_policy.parse("policy.toml", data, lambda path: path)
    return found.denied, found.hide, found.strict, found.maxima


@pytest.mark.parametrize("way", SAVED)
def test_each_file_means_what_its_clean_form_does(way, tmp_path):
    save = SAVED[way]
    for profile in (ROOT / "profiles").iterdir():
        assert parse_profile(save(profile.read_text())) == parse_profile(profile.read_bytes())
    assert ceiling(save(POLICY)) == ceiling(POLICY.encode())
    token = (ROOT / "tests/compatibility/samples/759fade/tokens/valid.token").read_text()
    (tmp_path / "token").write_bytes(save(token))
    assert tokens.open_token(None, token_file.read(str(tmp_path / "token"))) == tokens.open_token(None, token)


def test_the_case_of_a_key_does_not_count():
    assert parse_profile(b'Timeout = "1m"\nMAX-RESTARTS = 2').settings == {"timeout": 60, "max_restarts": 2}
    assert ceiling(POLICY.replace("max_timeout", "Max_Timeout").encode()) == ceiling(POLICY.encode())
    with pytest.raises(PolicyError, match="line 2: max_pids"):
        ceiling(b"\nMAX_PIDS = 0")
    with pytest.raises(PolicyError, match="Did you mean upstream"):
        parse_profile(b'secrets.KEY.UPSTREAM = "https://example.com"')


@pytest.mark.parametrize("read", [parse_profile, ceiling])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('hide =\u00a0["a"]', r"line 2.*\\xa0.*the no-break space U\+00A0"),
        ('\u200bhide = ["a"]', "line 2.*zero width space"),
        ('hide \uff1d ["a"]', "line 2.*fullwidth equals sign"),
        ("hide = [\u201ca\u201d]", "line 2.*curly quote"),
        ('hide = "a\u201d\n', "line 2.*curly quote"),
        ('hide = "a\u201d', "curly quote"),
        ("```toml\nstrict = true\n```", "line 2.*Remove the lines of ```"),
        ("strict = True", "line 2.*lower case"),
        ('hide = ["keys\\main.pem"]', "line 2.*Write a path with /"),
        ("strict = true\n".encode("utf-16-le"), "line 2.*UTF-16 is appended"),
        ("# café".encode("cp1252"), "line 2 is not UTF-8"),
        # These are valid TOML, and would hide nothing.
        ('hide = ["*.pem "]', r"ends with the space U\+0020"),
        ('hide = ["\u00a0*.pem"]', "no-break space"),
        ('hide = ["*.pem\u200e"]', "left-to-right mark"),
        ('hide = ["\u201c*.pem\u201d"]', "quotation mark"),
        ('hide = ["keys\\new.pem"]', "Write the path with /"),
        ('hide = "*.pem, *.key"', "several in one"),
        ('hide = ["$HOME/keys"]', "Write ~"),
    ],
)
def test_a_slip_is_named(read, data, message):
    with pytest.raises(PolicyError, match=message):
        read(b"# first\n" + (data if isinstance(data, bytes) else data.encode()))


@pytest.mark.parametrize(
    "entry",
    [
        "write:/srv ", "write:/srv\u00a0", "write:/srv, network", "read:/a,/b", "write:/srv, subprocess",
        "read:/a,workspace_rw", "read:/a; secret:KEY",
    ],
)  # fmt: skip
def test_a_denied_path_with_a_slip_does_not_pass_for_another_path(entry):
    with pytest.raises(PolicyError, match=r"line 1: deny_grants: .*(ends with|several in one)"):
        ceiling(f'deny_grants = ["{entry}"]'.encode())


def test_odd_names_that_are_meant_stay():
    names = ["My Keys/*", "a, b.txt", "données/*", "Shot at 1\u202fPM.png", "$RECYCLE.BIN", "*[,;]*"]
    names += ["Budget, read only.xlsx", "Q3, network diagrams/**", "plans; secret.md"]
    data = "hide = [{}]".format(",".join(f'"{name}"' for name in names)).encode()
    assert parse_profile(data).settings["hide"] == ceiling(data)[1] == tuple(names)


def test_an_escape_shows_that_a_slip_is_meant():
    assert parse_profile(rb'hide = ["a\u0020", "a\u0009b"]').settings["hide"] == ("a ", "a\tb")
    assert ceiling(rb'deny_grants = ["write:/a\u0020"]')[0][0][1].path == "/a "


def test_a_name_in_wide_letters_gets_the_right_suggestion():
    with pytest.raises(PolicyError, match=r"Did you mean coding\?"):
        load_profile("".join(chr(ord(letter) + 0xFEE0) for letter in "coding"), "/")


def test_an_empty_token_is_called_empty():
    with pytest.raises(PolicyError, match="the token is empty"):
        tokens.open_token(None, "\r\n")
