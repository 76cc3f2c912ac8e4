import errno

import pytest

from agent_run._cli.doctor.evidence import Redactor
from agent_run._sandbox.linux import fixes
from agent_run._sandbox.linux.machine import Machine, problem


@pytest.mark.parametrize(
    ("claimed", "kernel", "more", "said"),
    [
        ("x86_64", "x86_64", {"python_bits": 32}, "a 64-bit Python"),
        ("aarch64", "", {"python_bits": 32}, "a 64-bit Python"),
        ("armv8l", "aarch64", {}, "without linux32"),
        ("x86_64", "aarch64", {}, "--platform linux/arm64"),
        ("riscv64", "x86_64", {}, "--platform linux/amd64"),
        ("x86_64", "", {"seccomp_error": errno.EINVAL}, "Rosetta"),
        ("riscv64", "riscv64", {}, "Use x86_64 or aarch64"),
        ("x86_64", "", {"is_gvisor": True}, "runc"),
    ],
)
def test_a_machine_that_cannot_confine_gets_its_own_fix(claimed, kernel, more, said):
    assert said in problem(Machine(claimed=claimed, kernel=kernel, **{"python_bits": 64} | more))[1]


@pytest.mark.parametrize(
    ("claimed", "kernel"), [("x86_64", "x86_64"), ("aarch64", "aarch64"), ("x86_64", "")]
)
def test_a_supported_machine(claimed, kernel):
    assert problem(Machine(claimed=claimed, kernel=kernel, python_bits=64)) is None


@pytest.mark.parametrize("abi", [0, 1])
def test_docker_on_an_old_kernel_is_told_to_upgrade_the_host(abi):
    clues = fixes.HostClues(is_container=True, is_filtered=True, release="5.15.0-107-generic")
    assert "5.19 or later, while the container's host has 5.15.0" in fixes.why_no_landlock(abi, clues)
    assert "on the container's host" in fixes.for_landlock(clues) and "lsm=" not in fixes.for_landlock(clues)


def test_a_new_kernel_is_told_to_turn_landlock_on():
    clues = fixes.HostClues(release="6.1.0")
    assert "turned off" in fixes.why_no_landlock(0, clues) and "lsm=" in fixes.for_landlock(clues)


def test_the_longest_value_is_replaced_by_its_name():
    redact = Redactor({"HOME": "/home/someone", "OLDPWD": "/home/someone", "KEY": "/home/someone.*"}).redact
    assert redact({"a": ["/home/someone/x", ("/home/someone.*", 1)]}) == {"a": ["$HOME/x", ("$KEY", 1)]}
    assert Redactor({"SHLVL": "1"}).redact("1") == "1"
