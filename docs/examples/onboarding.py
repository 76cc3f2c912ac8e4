"""An agent that onboards a new colleague through an HTTP service, and can be killed at any point.

    agent-run --grant network:localhost:8000 -- python onboarding.py http://localhost:8000 ada

Each step creates one thing at the URL /STEP/NAME. The service must accept PUT to create it, GET to look for
it, and DELETE to remove it. After a kill, `agent-ctl resume RUN` finishes the job without repeating a step,
and `agent-ctl compensate RUN` undoes the steps that can be undone.
"""

import sys
import urllib.error
import urllib.request

from agent_run import guest

STEPS = ("account", "mailbox", "groups", "welcome")


def request(method: str, url: str) -> bool:
    """Send one request. Return False if the service answers 404, and True if it succeeds."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=30).close()
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return False
    return True


def onboard(service: str, name: str) -> None:
    # A restarted or resumed run goes on from the last step that was saved.
    state = guest.last_checkpoint() or {"step": 0}
    while state["step"] < len(STEPS) and not guest.should_stop():
        step = STEPS[state["step"]]
        url = f"{service}/{step}/{name}"
        with guest.effect(
            step,
            # If a kill comes between the effect and the checkpoint, the key shows that the step is done.
            key=f"{step}-{name}",
            # The command that undoes this step. The welcome message has none, as it cannot be unsent.
            compensate=None if step == "welcome" else [sys.executable, __file__, "--undo", url],
            # If a kill comes during the request, the next attempt asks the service whether it arrived.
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
