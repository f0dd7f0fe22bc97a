"""The one clock that every library is timed with."""

import json
import time


class Stopwatch:
    """Steps per second between two updates, after a warm-up that leaves compilation out."""

    def __init__(self, seconds: float, warmup: float = 2.0) -> None:
        self._seconds, self._warmup = seconds, warmup
        self._marks: list[tuple[float, int]] = []

    def mark(self, steps: int) -> bool:
        """Notes that an update has finished after `steps` steps. True once the time is up."""
        self._marks.append((time.perf_counter(), steps))
        timed = self._timed()
        return len(timed) > 1 and timed[-1][0] - timed[0][0] >= self._seconds

    def report(self) -> None:
        (start, first), *_, (end, last) = self._timed()
        print(json.dumps({"steps_per_second": (last - first) / (end - start)}))

    def _timed(self) -> list[tuple[float, int]]:
        return [mark for mark in self._marks if mark[0] >= self._marks[0][0] + self._warmup]
