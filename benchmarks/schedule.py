"""Runs cases, side by side while they compile and one at a time while they are timed."""

import fcntl
import multiprocessing
import re
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from benchmarks import attention, contest, layer, ops, patch

CASES = ops.CASES | layer.CASES | attention.CASES | patch.CASES


def run(cases: Sequence[str], contenders: str, jobs: int) -> Iterator[contest.Figure]:
    with tempfile.NamedTemporaryFile() as lock:
        if jobs == 1:
            for case in cases:
                yield from _run_case(case, contenders, lock.name)
            return
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            for done in as_completed(
                pool.submit(_run_case, x, contenders, lock.name) for x in cases
            ):
                yield from done.result()


def _run_case(case: str, contenders: str, lock_path: str) -> list[contest.Figure]:
    """A case that fails is reported, and has no figures."""
    try:
        with open(lock_path) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            torch.manual_seed(0)
            own = CASES[case]()
            with own.setting():
                checked = list(contest.check(case, own, lambda x: bool(re.search(contenders, x))))
                torch.cuda.empty_cache()
                fcntl.flock(lock, fcntl.LOCK_EX)
                return contest.measure(own, checked)
    except Exception:
        traceback.print_exc()
        return []
