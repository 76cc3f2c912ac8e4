"""Which commands in the caller's git settings are taken for holding a credential."""

import pytest

from agent_run._policy.git_carried import may_hold_a_credential


@pytest.mark.parametrize(
    "command",
    [
        "!curl -H 'Authorization: Bearer dummy' example.com",
        "!curl -u me:dummy example.com",
        "!API_KEY=dummy ./publish",
        "!tool --password dummy",
        "push https://dummy@example.com/a",
        "!psql postgres://me:dummy@example.com",
        f"!curl example.com/hooks/{'a1' * 12}",
    ],
)
def test_a_credential_is_noticed(command):
    assert may_hold_a_credential(command)


@pytest.mark.parametrize(
    "command",
    [
        "git-lfs clean -- %f",
        f"/nix/store/{'a1' * 16}-git-lfs/bin/git-lfs filter-process",
        "ssh -i ~/.ssh/work_key -o IdentitiesOnly=yes",
        "ansible-vault view --vault-password-file ~/.vault",
        "detect-secrets-hook --baseline .secrets.baseline",
        "!git secret reveal",
        "!tool --token $TOKEN",
        "push ssh://git@example.com/a",
    ],
)
def test_an_ordinary_command_is_left_alone(command):
    assert not may_hold_a_credential(command)
