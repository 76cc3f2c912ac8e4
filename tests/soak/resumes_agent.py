"""The agent of `resumes`. Each step is an effect that adds its number to the file `world`.

The file `orders` says at which tick of this life to ring the trial, whether to wait there, and when to end.
"""

import json
import os
import time

from agent_run import guest

_MOST_STEPS = 40


def main() -> None:
    with open("orders") as file:
        orders = json.load(file)
    ticks = iter(range(orders["tick"], -(10**6), -1))

    def tick(place: str) -> None:
        if next(ticks) == 0:
            add("rings", place)
            time.sleep(120 * orders["waits"])

    first = guest.last_checkpoint() or 0
    for step in range(first, orders["steps"] or first + _MOST_STEPS):
        check = (lambda step=step: has_happened(step)) if orders["checks"] else None
        tick("before an effect")
        try:
            with guest.effect("step", key=str(step), check=check) as effect:
                if not effect.already_done:
                    tick("in an effect, before the act")
                    add("world", step)
                    tick("in an effect, after the act")
        except guest.UnknownEffect:
            pass  # it is left to a person
        tick("after an effect")
        if step % 3 == 2:  # so that a later life goes over some steps again
            guest.checkpoint(step + 1)
    if not orders["steps"]:
        add("rings", "too late, after its last step")
        time.sleep(120)


def add(name: str, line: object) -> None:
    descriptor = os.open(name, os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def has_happened(step: int) -> bool:
    with open("world") as file:
        return str(step) in file.read().split()


main()
