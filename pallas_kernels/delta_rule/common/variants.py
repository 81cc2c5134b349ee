"""The variants of the chunked rule. A further one is a folder of kernels and a record here."""

from dataclasses import dataclass

from pallas_kernels.runtime.launch import Ref


@dataclass(frozen=True)
class Variant:
    folder: str  # It has `triton/passes.py` and `hopper/passes.py`, each with `PASSES`.
    gate_axes: str  # Of one token's g.
    activates_gates: bool  # Whether its kernels take raw gates. If not, a small kernel runs first.
    mosaic_keys: tuple[int, ...]  # The head sizes that its Mosaic kernels take.
    mosaic_values: tuple[int, ...]
    cost_kind: str = ""  # Its own entry in a device profile, if it has one.
    key_matmuls: int = 1  # How often a chunk's keys are multiplied with each other, typically.
    splits_often: bool = True  # Whether its Mosaic kernels split long sequences of a few heads.

    def has_mosaic_kernels(self, k: Ref, v: Ref) -> bool:
        fits = k.shape[-1] in self.mosaic_keys and v.shape[-1] in self.mosaic_values
        return fits and k.dtype.itemsize == 2


HEAD_GATE = Variant("head_gate", "Hv", False, (96, 128), (128, 192, 256))
CHANNEL_GATE = Variant(
    "channel_gate", "Hv K", True, (128,), (128,), "channel_gates", key_matmuls=4, splits_often=False
)
VARIANTS = HEAD_GATE, CHANNEL_GATE


def variant_of(g: Ref, beta: Ref) -> Variant:
    return CHANNEL_GATE if len(g.shape) > len(beta.shape) else HEAD_GATE
