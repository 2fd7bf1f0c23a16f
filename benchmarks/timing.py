"""Wall-clock timing shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any


def milliseconds(call: Callable[[], Any], wait: Callable[[Any], Any], calls: int = 20, rounds: int = 5) -> float:
    """The median over rounds of the mean time of back-to-back calls, after a warm-up.

    `wait` takes a call's result and returns once the device has finished it.
    """
    for _ in range(3):
        wait(call())

    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) * 1000 / calls

    return statistics.median(one_round() for _ in range(rounds))


def in_turns(
    contenders: Sequence[Callable[[], Any]], wait: Callable[[Any], Any], calls: int, laps: int = 5
) -> list[float]:
    """Each contender's `milliseconds`, over laps in which all take turns: on a CPU, whichever runs first is slower."""
    times = [[milliseconds(call, wait, calls, rounds=1) for call in contenders] for _ in range(laps)]
    return [statistics.median(own) for own in zip(*times, strict=True)]
