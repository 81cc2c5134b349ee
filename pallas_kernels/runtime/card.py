"""What launch settings need to know about a GPU."""

from dataclasses import dataclass

_KIB = 1024
# The most shared memory that one block may ask for, by compute capability.
_SHARED_BYTES = {80: 163 * _KIB, 87: 163 * _KIB, 90: 227 * _KIB, 100: 227 * _KIB, 103: 227 * _KIB}


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU: its compute capability (90 for sm_90) and number of SMs."""

    capability: int
    multiprocessors: int
    # Whether each kind of kernel has its compiler at hand.
    has_mosaic: bool = True
    has_triton: bool = True

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.capability, 99 * _KIB)


H100 = Card(capability=90, multiprocessors=132)
