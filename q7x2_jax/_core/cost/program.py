"""What a front end records: tasks and markers in program order, joined by the values they share."""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from q7x2_jax._core.cost.work import Work


class Value(NamedTuple):
    """An array. A view has its source's buffer, and the bytes that it touches of the `whole`."""

    buffer: int
    bytes: int
    whole: int


class Fusion(enum.Enum):
    NEVER = enum.auto()
    LAST = enum.auto()  # It can take in the ops before it, and its result is stored.
    ANYWHERE = enum.auto()


class Task(NamedTuple):
    """An op. One without work is no event, and only makes its outputs wait for its inputs."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    work: Work | None
    fusion: Fusion = Fusion.NEVER
    scope: int = 0  # Tasks fuse within one scope, such as one turn of a loop.
    repeats: int = 1  # The turns of a loop that is too long to write out.
    backward: bool = False
    has_effect: bool = False
    stream: int = 0


class Mark(enum.StrEnum):
    """The kinds of marker, each named as its function is."""

    BEGIN = "mark_region_begin"
    END = "mark_region_end"
    COPY = "copy_region"
    BIND = "wait_and_bind"
    RECORD = "record"
    PASS = "pass"  # What is left of a marker that has nothing more to say.


class Marker(NamedTuple):
    """Its first input is x, and any others are tokens."""

    name: Mark
    inputs: tuple[Value, ...]
    outputs: tuple[Value]
    number: int  # The region or the stream.
    differentiated: bool = False
    repeats: int = 1


Node = Task | Marker


@dataclass
class Program:
    """A traced function.

    Attributes:
        nodes: In the order in which they are issued.
        results: The buffers that it returns, or None if unused ops run too, as in torch.
        unknown: The names of the tasks that are charged only their bytes.
        notes: What else the estimate had to assume.
    """

    nodes: list[Node] = field(default_factory=list)
    results: set[int] | None = None
    unknown: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def value(self, nbytes: int) -> Value:
        return Value(next(self.numbers), nbytes, nbytes)

    def alias(self, x: Value) -> Value:
        """Returns a new value for x's buffer, as a marker does."""
        return x._replace(buffer=next(self.numbers))
