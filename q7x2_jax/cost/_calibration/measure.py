"""Compiles the cases side by side, and then times them one at a time.

The work is done in other processes. Lowering holds the interpreter's lock, and a crash or a hang in
a compiler or in CUPTI must not cost the other measurements.
"""

import collections
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from q7x2_jax.cost._calibration.cases import Case
from q7x2_jax.cost._calibration.worker import serve

_MOST_WORKERS = 8
_PATIENCE_S = 300

CaseList = Callable[[], Sequence[Case]]
"""Gives the cases. It must be picklable."""


class _Worker:
    def __init__(self, list_cases: CaseList) -> None:
        self._list_cases, self._is_stopped = list_cases, False
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(self._list_cases, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._compiled: set[str] = set()

    def compile(self, name: str) -> str | None:
        """Compiles a case. Returns the reason if it fails."""
        if name in self._compiled:
            return None
        if (reason := self._ask(name)) is None:
            self._compiled.add(name)
        return reason

    def time(self, name: str) -> Any:
        """The kernels of each call, or the reason for a failure."""
        return self.compile(name) or self._ask(name)

    def stop(self) -> None:
        self._is_stopped = True
        self._process.kill()
        self._process.join()

    def _ask(self, name: str) -> Any:
        try:
            self._pipe.send(name)
            if self._pipe.poll(_PATIENCE_S):
                return self._pipe.recv()
            reason = f"it took more than {_PATIENCE_S} s"
        except (EOFError, OSError):
            reason = "its process crashed"
        if not self._is_stopped:
            self._process.kill()
            self._start()
        return reason


def measure(list_cases: CaseList, progress: Callable[[str], None]) -> dict[str, Any]:
    """Each case's median time and kernels, or why it failed."""
    names = [case.name for case in list_cases()]
    waiting = collections.deque(enumerate(names, 1))
    measured, kernels, failed = {}, {}, {}

    def compile_some(worker: _Worker) -> list[str]:
        own: list[str] = []
        while True:
            try:
                number, name = waiting.popleft()
            except IndexError:
                return own
            progress(f"Compiling {number} of {len(names)}: {name}")
            if reason := worker.compile(name):
                failed[name] = reason
            else:
                own.append(name)

    def record(name: str, calls: Any) -> None:
        totals = [] if isinstance(calls, str) else [sum(us for _, us in call) for call in calls]
        if not totals or (middle := statistics.median_low(totals)) <= 0:
            failed[name] = "CUPTI saw no kernel" if totals else calls
            return
        measured[name] = round(middle, 3)
        kernels[name] = [[x[:80], round(us, 3)] for x, us in calls[totals.index(middle)]]

    workers = [_Worker(list_cases) for _ in range(min(os.cpu_count() or 1, _MOST_WORKERS))]
    pool = ThreadPoolExecutor(len(workers))
    try:
        for worker, own in zip(workers, list(pool.map(compile_some, workers)), strict=True):
            for name in own:
                progress(f"Timing {len(measured) + len(failed) + 1} of {len(names)}: {name}")
                record(name, worker.time(name))
            worker.stop()  # Its memory on the card is then free for the next one.
    finally:
        waiting.clear()
        for worker in workers:
            worker.stop()
        pool.shutdown()
    return {"measured_us": measured, "failed": failed, "kernels": kernels}
