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
METHODS = ("rrf", "minmax")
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
        check_count("k", self.k)
        check_count("rerank_depth", self.rerank_depth)
        if not (is_number(self.rerank_weight) and self.rerank_weight >= 0):
            raise ValueError(f"rerank_weight must be a number from 0, not {self.rerank_weight!r}.")
        for depth in [self.depth] if isinstance(self.depth, Real) else _values("depth", self.depth):
            check_count("depth", depth)
        if self.c is not None and not (is_number(self.c) and self.c > 0):
            raise ValueError(f"c must be a positive number, not {self.c!r}. The usual value is 60.")
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {self.method!r}.")
        if not self.auto:
            for weight in _values("weights", self.weights):
                if not is_number(weight) or weight < 0:
                    raise ValueError(f"weights must be finite and not negative, not {weight!r}.")
        for score in _values("min_score", self.min_score):
            if not is_number(score):
                raise ValueError(f"min_score must hold numbers, not {score!r}.")

    @property
    def auto(self) -> bool:
        """Whether the weights are chosen for each query, as they are if no formula is given."""
        if self.weights is None:
            return self.c is None and self.method == "rrf"
        return isinstance(self.weights, str) and self.weights == "auto"

    def leg_weights(self, names: Sequence[str]) -> dict[str, float]:
        """Each leg's fixed weight: 1 unless given."""
        weights = _by_leg("weights", None if self.auto else self.weights, names, 1.0)
        if not any(weights.values()):
            raise ValueError("The weights are all zero. Give at least one leg a positive weight.")
        return {name: float(weight) for name, weight in weights.items()}

    def leg_depths(self, names: Sequence[str]) -> dict[str, int]:
        """How many candidates each leg is asked for, before `k` is taken into account."""
        depths = [self.depth] * len(names) if isinstance(self.depth, Real) else self.depth
        return {n: int(d) for n, d in _by_leg("depth", depths, names, DEFAULT_DEPTH).items()}

    def leg_min_scores(self, names: Sequence[str]) -> dict[str, float | None]:
        """The raw score below which each leg's hits do not count."""
        return _by_leg("min_score", self.min_score, names, None)

    def to_dict(self) -> dict[str, Any]:
        """The settings as keyword arguments for a retriever."""
        unset = {name: getattr(FusionOptions, name) for name in ("rerank_depth", "rerank_weight")}
        return {
            n: v
            for n, v in asdict(self).items()
            if v is not None and (n not in unset or v != unset[n])
        }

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
    if settings is None:
        return explicit
    loaded = settings if isinstance(settings, Settings) else Settings.load(settings)
    return loaded.to_dict() | explicit


def is_number(value: Any) -> bool:
    """Whether a value is a finite number, which a boolean is not."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_count(name: str, value: Any) -> None:
    """Refuse anything but a whole number of hits."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not 0 < int(value) <= MAX_DEPTH
    ):
        raise ValueError(f"{name} must be a whole number from 1 to {MAX_DEPTH:,}, not {value!r}.")


def _values(setting: str, given: Any) -> list[Any]:
    if given is None:
        return []
    if isinstance(given, str) or not hasattr(given, "__len__"):
        auto = ', or "auto"' if setting == "weights" else ""
        raise ValueError(
            f"{setting} must be a list with one value a leg, or a dict by leg name{auto}, "
            f"not {given!r}."
        )
    return list(given.values() if isinstance(given, Mapping) else given)


def _by_leg(setting: str, given: Any, names: Sequence[str], default: Any) -> dict[str, Any]:
    if given is None:
        return dict.fromkeys(names, default)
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
