"""Overload control, on a simulated clock."""

import heapq
from collections import Counter

import numpy as np
import pytest

from guard.errors import OverloadedError
from guard.server.core import admission


def simulate(monkeypatch, rate, slots, seconds, deadline, serial=False):
    """Poisson arrivals at a model that works on `slots` requests at once, for `seconds` each."""
    clock, outcomes = [0.0], Counter()
    monkeypatch.setattr(admission, "perf_counter", lambda: clock[0])
    delay, free, running = admission.QueueDelay(serial=serial), [0.0] * slots, []
    for now in np.cumsum(np.random.default_rng(0).exponential(1 / rate, 20_000)).tolist():
        while running and running[0][0] <= now:
            clock[0], ticket, in_time = heapq.heappop(running)
            delay.leave(1, ticket, in_time)
        clock[0] = now
        try:
            ticket = delay.enter(1, deadline)
        except OverloadedError:
            outcomes["refused"] += 1
            continue
        end = max(now, free[0]) + seconds
        heapq.heapreplace(free, end)
        in_time = deadline is None or end - now <= deadline
        heapq.heappush(running, (end if in_time else now + deadline, ticket, in_time))
        outcomes["in time" if in_time else "late"] += 1
    return outcomes, now * slots / seconds


@pytest.mark.parametrize("load", [2, 5])
@pytest.mark.parametrize(
    ("slots", "seconds", "serial"), [(1, 1e-3, True), (1, 5e-3, False), (8, 0.02, False)]
)
def test_overload_keeps_the_capacity_and_refuses_the_rest(
    monkeypatch, slots, seconds, serial, load
):
    outcomes, capacity = simulate(monkeypatch, load * slots / seconds, slots, seconds, 0.1, serial)
    assert outcomes["in time"] >= 0.9 * capacity
    assert outcomes["late"] <= 0.05 * capacity


@pytest.mark.parametrize(
    ("rate", "slots", "seconds", "deadline"),
    [(700, 1, 1e-3, 0.1), (2000, 500, 0.08, 0.1), (2000, 1, 1e-3, None)],
    ids=["busy", "slow but parallel", "no deadline"],
)
def test_nobody_is_refused_who_could_be_served(monkeypatch, rate, slots, seconds, deadline):
    outcomes, _ = simulate(monkeypatch, rate, slots, seconds, deadline, serial=slots == 1)
    assert outcomes.keys() == {"in time"}
