"""Parameters that run only with --thorough."""

import pytest


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def usually(values, *usual):
    """All the values, of which only the usual ones run without --thorough."""
    return [value if value in usual else extra(value) for value in values]
