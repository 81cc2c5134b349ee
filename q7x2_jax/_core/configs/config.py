"""The values of a `config.json`, with checks whose errors name the file and the key."""

import numbers
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

LARGEST_SIZE = 2**24

_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Config:
    """A model's settings. A default stands in for an absent key, and not for a null."""

    source: str
    values: Mapping[str, Any]

    @property
    def family(self) -> str:
        """The name that a multimodal model and its text model share, or "" if there is none."""
        name = self.values.get("model_type")
        return name.removesuffix("_text") if isinstance(name, str) else ""

    def get(self, key: str, default: Any = None) -> Any:
        return self._find(key, default)[1]

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """A whole number, which must be there if it has no default."""
        name, value = self._find(key, default)
        if value is None:
            raise ValueError(f"{self.source} lacks {key}")
        if not _is_number(value) or not least <= value <= LARGEST_SIZE or value != int(value):
            raise self.wrong(name, f"a whole number from {least} to {LARGEST_SIZE}", value)
        return int(value)

    def fraction(self, key: str, default: float) -> float:
        name, value = self._find(key, default)
        if not (_is_number(value) and 0 <= value <= 1):
            raise self.wrong(name, "a number from 0 to 1", value)
        return value

    def positive(self, key: str, default: float | None) -> float:
        name, value = self._find(key, default)
        if not (_is_number(value) and 0 < value < 2**128):
            raise self.wrong(name, "a number above 0", value)
        return float(value)

    def negative_or_none(self, key: str, default: float | None = None) -> float | None:
        name, value = self._find(key, default)
        if value is not None and not (_is_number(value) and -(2**128) < value < 0):
            raise self.wrong(name, "a number below 0, or null", value)
        return None if value is None else float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        name, value = self._find(key, default)
        if not isinstance(value, bool):
            raise self.wrong(name, "true or false", value)
        return value

    def choice(self, key: str, value: Any, choices: Collection[str]) -> str:
        """`value`, which is the key's or one of its entries."""
        if not isinstance(value, str) or value not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}", value)
        return value

    def items(self, key: str, kind: type) -> list[Any] | None:
        name, value = self._find(key, None)
        is_list = isinstance(value, list | tuple)
        if value is not None and not (is_list and all(type(x) is kind for x in value)):
            raise self.wrong(
                name, f"a list of {'names' if kind is str else 'whole numbers'}", value
            )
        return None if value is None else list(value)

    def per_layer(self, key: str, depth: int, kinds: Mapping[str, _Kind]) -> list[_Kind] | None:
        """What each name in the key's list stands for."""
        if (names := self.items(key, str)) is None:
            return None
        if len(names) != depth:
            raise ValueError(f"{self.source}: {key} has {len(names)} entries for {depth} layers")
        return [kinds[self.choice(f"each of {key}", name, kinds)] for name in names]

    def section(self, key: str) -> "Config":
        """The settings that are nested under the key. There may be none."""
        value = self.get(key)
        if not isinstance(value, Mapping | None):
            raise self.wrong(key, "an object", value)
        return Config(f"{self.source}, {key}", value or {})

    def wrong(self, key: str, expected: str, value: Any) -> ValueError:
        return ValueError(f"{self.source}: {key} must be {expected}, got {reprlib.repr(value)}")

    def _find(self, key: str, default: Any) -> tuple[str, Any]:
        """The key as the file spells it, and its value."""
        return key, self.values.get(key, default)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
