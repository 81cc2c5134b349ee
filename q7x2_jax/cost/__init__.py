"""What a function would cost on a GPU, from its shapes alone.

A front end turns a function into a `Program` of tasks, each with its `Work`. Repeated regions are
then written out, tasks are fused as XLA would fuse them, and each is scheduled on its stream for
the time that a device's `Profile` gives it. The code is in `q7x2_jax/_core/cost/`.
"""

from q7x2_jax._core.cost.jaxpr import estimate
from q7x2_jax._core.cost.report import Event, Report

__all__ = ["Event", "Report", "estimate"]
