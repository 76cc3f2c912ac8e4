"""Another clock for one module."""

import time
from types import SimpleNamespace


def replace_time(monkeypatch, module, **functions):
    """To change `time` itself would reach threads that other tests have started."""
    monkeypatch.setattr(module, "time", SimpleNamespace(**(vars(time) | functions)))
