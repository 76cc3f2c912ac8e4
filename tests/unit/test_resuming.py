"""Which flips of the switch kept a run down. `on --resume` of any of their scopes may bring it back."""

import pytest

from agent_run._control.resuming import outage


def flips(story):
    """Each word is a scope's first letter, then - for off or + for on. A flip's id is its place."""
    scopes = {"g": "global", "a": "agent:crawler", "t": "tenant:acme", "x": "tenant:other", "f": "global"}
    return [
        {"scope": scopes[word[0]], "state": "on" if word[1] == "+" else "off", "toggle_id": str(place)}
        | {"origin": "fleet" if word[0] == "f" else None}
        for place, word in enumerate(story.split())
    ]


@pytest.mark.parametrize(
    ("story", "killed_by", "expected"),
    [
        ("g- g+", "0", "0"),
        ("t- g- t+ g+", "0", "01"),
        ("t- g- g+ a- t+ a+", "0", "013"),
        ("t- t+ g- g+", "0", "0"),  # it could have been resumed in between
        ("g- g+ t- t+", "2", "2"),
        ("x- t- t+ x+", "1", "1"),  # another tenant's switch never held it
        ("f- g- g+ t- t+", "0", "013"),  # a local `on` does not clear the fleet's
        ("g- g+", None, ""),
    ],
)
def test_an_outage_lasts_while_any_scope_that_covers_the_run_is_off(story, killed_by, expected):
    assert outage(flips(story), "crawler", "acme", killed_by) == set(expected)
