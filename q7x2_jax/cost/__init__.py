"""What a function would cost on a GPU, from its shapes alone.

A front end turns a function into a `Program` of tasks, each with its `Work`. `_regions` writes out
the copies, `_fusion` merges what XLA would, and `_schedule` puts the tasks on streams at the times
that a device's `Profile` gives them.
"""

from q7x2_jax._core.cost.jaxpr import estimate
from q7x2_jax._core.cost.report import Event, Report

__all__ = ["Event", "Report", "estimate"]
