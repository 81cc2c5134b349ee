"""The ranks of a gloo process group as threads, so that they share their compiled programs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from torch_bridge._general import run as general


def on_ranks(count, check):
    """Calls `check(group)` on each rank. They talk over loopback, and a hang becomes an error."""
    store, compiling, compiled = dist.HashStore(), threading.Lock(), general._compiled

    def compile_once(*job):
        with compiling:
            return compiled(*job)

    def run(rank):
        gloo = dist.ProcessGroupGloo(store, rank, count, timedelta(seconds=200))
        group, kind = dist.ProcessGroup(store, rank, count), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, gloo)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # A GPU has one such thread.
                check(group)
        except BaseException as error:
            return error

    with (
        mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"),
        mock.patch.object(general, "_compiled", compile_once),
        mock.patch.object(dist, "get_backend", lambda group: "gloo"),
        ThreadPoolExecutor(count) as pool,
    ):
        errors = [x for x in pool.map(run, range(count)) if x is not None]
    if errors:
        raise BaseExceptionGroup("ranks failed", errors)
