"""The numbers that shape a ranking, checked in one place and kept as TOML."""

import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar

import tomli_w

DEFAULT_C = 60
DEFAULT_DEPTH = 100
MAX_DEPTH = 1_000_000
_COUNT = f"a whole number from 1 to {MAX_DEPTH:,}"
RERANK = "rerank"  # the name under which a reranker votes

T = TypeVar("T")
PerLeg = Sequence[T] | Mapping[str, T]
Weights = PerLeg[float] | Literal["auto"] | None


@dataclass(eq=False)
class FusionOptions:
    """How many hits to fetch and return, and how to fuse them.

    `depth`, `weights` and `min_score` take a list in the order of the legs or a dict by name.
    """

    k: int = 10
    depth: int | PerLeg[int] = DEFAULT_DEPTH
    c: float | None = None
    weights: Weights = None
    method: Literal["rrf", "minmax"] = "rrf"
    min_score: PerLeg[float] | None = None
    rerank_depth: int = 20
    rerank_weight: float = 1


@dataclass
class Settings(FusionOptions):
    """The options that shape a ranking, checked. `tune` finds them, and TOML files hold them."""

    def __post_init__(self) -> None:
        c, vote = self.c, self.rerank_weight
        check_count("k", self.k)
        check_count("rerank_depth", self.rerank_depth)
        for depth in [self.depth] if isinstance(self.depth, Real) else _values("depth", self.depth):
            check_count("depth", depth)
        expect("c", c, "a positive number, such as 60", c is None or (is_number(c) and c > 0))
        expect("method", self.method, '"rrf" or "minmax"', self.method in ("rrf", "minmax"))
        expect("rerank_weight", vote, "a number from 0", is_number(vote) and vote >= 0)
        for weight in () if self.auto else _values("weights", self.weights):
            expect("weights", weight, "finite and not negative", is_number(weight) and weight >= 0)
        for score in _values("min_score", self.min_score):
            expect("min_score", score, "numbers", is_number(score))

    @property
    def auto(self) -> bool:
        """Whether the weights are chosen for each query, as they are if no formula is given."""
        if self.weights is None:
            return self.c is None and self.method == "rrf"
        return isinstance(self.weights, str) and self.weights == "auto"

    def leg_weights(self, names: Sequence[str]) -> dict[str, float]:
        """Each leg's fixed weight: 1 unless given."""
        weights = by_leg("weights", None if self.auto else self.weights, names, 1.0)
        if not any(weights.values()):
            raise ValueError("The weights are all zero. Give at least one leg a positive weight.")
        return {name: float(weight) for name, weight in weights.items()}

    def to_dict(self) -> dict[str, Any]:
        """The settings as keyword arguments for a retriever."""
        values = {name: value for name, value in asdict(self).items() if value is not None}
        unset = {n for n, value in values.items() if value == getattr(FusionOptions, n)}
        return {n: v for n, v in values.items() if not (n.startswith("rerank") and n in unset)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a TOML file that `load`, `settings=` and `--settings` read."""
        Path(path).write_text(tomli_w.dumps(self.to_dict()), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Settings":
        """Read and check a TOML file."""
        try:
            values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            if unknown := values.keys() - SETTING_NAMES:
                raise ValueError(f"Unknown settings {sorted(unknown)}. Use {SETTING_NAMES}.")
            return cls(**values)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


SETTING_NAMES = tuple(field.name for field in fields(Settings))


def unpack_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Spread `settings=` (an object or a file) among keyword arguments, which win over it."""
    explicit = dict(arguments)
    settings = explicit.pop("settings", None)
    if not isinstance(settings, Settings | None):
        settings = Settings.load(settings)
    return settings.to_dict() | explicit if settings else explicit


def expect(name: str, value: object, expected: str, is_valid: bool) -> None:
    """Refuse a bad argument, and say what it must be."""
    if not is_valid:
        raise ValueError(f"{name} must be {expected}, not {value!r}.")


def is_number(value: Any) -> bool:
    """Whether a value is a finite number, which a boolean is not."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_count(name: str, value: Any) -> None:
    """Refuse anything but a whole number of hits."""
    is_whole = type(value) is int or (isinstance(value, Integral) and is_number(value))
    expect(name, value, _COUNT, is_whole and 0 < value <= MAX_DEPTH)


def _values(setting: str, given: Any) -> list[Any]:
    if given is None:
        return []
    forms = "a list with one value a leg, or a dict by leg name"
    forms += ', or "auto"' if setting == "weights" else ""
    expect(setting, given, forms, hasattr(given, "__len__") and not isinstance(given, str))
    return list(given.values() if isinstance(given, Mapping) else given)


def by_leg(setting: str, given: Any, names: Sequence[str], default: Any) -> dict[str, Any]:
    """Each leg's value of a setting that is a list, a dict by name, or one value for all."""
    if given is None or isinstance(given, Real):
        return dict.fromkeys(names, default if given is None else given)
    if isinstance(given, Mapping):
        if unknown := given.keys() - names:
            raise ValueError(f"{setting} names {sorted(unknown)}, but the legs are {list(names)}.")
        return {name: given.get(name, default) for name in names}
    if len(given) != len(names):
        raise ValueError(
            f"{setting} has {len(given)} values for the {len(names)} legs {list(names)}. "
            "Give one value a leg."
        )
    return dict(zip(names, given, strict=True))
