"""The run's versions of /etc/passwd, /etc/group and /etc/hosts."""

import pytest

from agent_run._policy.system_files import Identity, group_text, hosts_text, passwd_text

ADA = Identity(1000, 100, "ada", "users", "Ada", "/bin/bash")
ROOT = "root:x:0:0::/root:/bin/sh\n"
OWN = "ada:x:1000:100:Ada:/home/ada:/bin/bash\n"


def test_files_that_are_right_already_are_not_replaced():
    assert passwd_text(ROOT + OWN, ADA, "/home/ada") is None
    assert group_text("users:x:100:\n", ADA) is None
    assert hosts_text("127.0.0.1 localhost\r\n::1 localhost\r\n127.0.1.1\tBox # here\r\n", "box") is None


@pytest.mark.parametrize("present", ["", "#" + OWN, OWN.replace("/home", "/nfs"), "+@staff::::::\n"])
def test_the_callers_entry_comes_first_and_once(present):
    lines = passwd_text(ROOT + present, ADA, "/home/ada").splitlines(keepends=True)
    assert lines[:2] == [OWN, ROOT] and not any(line.startswith("ada:") for line in lines[1:])


@pytest.mark.parametrize("home", ["/a:b", "/a\nroot2:x:0"])
def test_a_home_that_passwd_cannot_hold_is_left_out(home):
    assert passwd_text(ROOT, ADA, home) is None


def test_only_the_hosts_own_names_move_to_the_loopback():
    hosts = "192.0.2.7 box.example.com box\n192.0.2.8 other # not box\n"
    expected = "127.0.0.1 box.example.com box\n192.0.2.8 other # not box\n127.0.0.1 localhost\n"
    assert hosts_text(hosts, "Box") == expected
