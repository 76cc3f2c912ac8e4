"""An agent that onboards a new colleague through an HTTP service, and can be killed at any point.

    agent-run --grant network:localhost:8000 -- python onboarding.py http://localhost:8000 ada

The service takes PUT, GET and DELETE on /STEP/NAME.
"""

import sys
import urllib.error
import urllib.request

from agent_run import guest

STEPS = ("account", "mailbox", "groups", "welcome")


def request(method: str, url: str) -> bool:
    """Whether the thing is there."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=30).close()
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return False
    return True


def onboard(service: str, name: str) -> None:
    state = guest.last_checkpoint() or {"step": 0}
    while state["step"] < len(STEPS) and not guest.should_stop():
        step = STEPS[state["step"]]
        url = f"{service}/{step}/{name}"
        with guest.effect(
            step,
            key=f"{step}-{name}",
            # A message that has been sent cannot be taken back.
            compensate=None if step == "welcome" else [sys.executable, __file__, "--undo", url],
            check=lambda url=url: request("GET", url),
        ) as effect:
            if not effect.already_done:
                request("PUT", url)
        guest.report(turns=1)
        state["step"] += 1
        guest.checkpoint(state)


if __name__ == "__main__":
    if sys.argv[1] == "--undo":
        request("DELETE", sys.argv[2])
    else:
        onboard(*sys.argv[1:])
