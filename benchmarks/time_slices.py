"""Runs long rivals in alternation, since a host's speed drifts from one minute to the next."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from tvm_qwen.runner.guest import Guest

_SECONDS_FOR_EACH_GUEST = 0.25


def in_turns(
    teams: Sequence[Sequence[Guest]], work: Callable[[Guest], object]
) -> list[list[float]]:
    """How long each guest took over `work`, while its team had the machine and the rest stood."""
    guests = [guest for team in teams for guest in team]
    seconds = dict.fromkeys(guests, 0.0)

    def call(guest: Guest) -> float:
        work(guest)
        return time.monotonic()

    with ThreadPoolExecutor(len(guests)) as pool:
        try:
            _signal(guests, signal.SIGSTOP)
            ends = {guest: pool.submit(call, guest) for guest in guests}
            while not all(end.done() for end in ends.values()):
                for team in teams:
                    running, start = [g for g in team if not ends[g].done()], time.monotonic()
                    _signal(running, signal.SIGCONT)
                    wait([ends[g] for g in running], _SECONDS_FOR_EACH_GUEST * len(team))
                    _signal(running, signal.SIGSTOP)
                    for guest in running:
                        end = ends[guest].result() if ends[guest].done() else time.monotonic()
                        seconds[guest] += end - start
        finally:
            _signal(guests, signal.SIGCONT)
    return [[seconds[guest] for guest in team] for team in teams]


def _signal(guests: Sequence[Guest], number: signal.Signals) -> None:
    for guest in guests:
        os.kill(guest.pid, number)
