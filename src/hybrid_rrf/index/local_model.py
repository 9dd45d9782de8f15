"""Embedding models that run in this process, through fastembed."""

import os
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any

import platformdirs

from hybrid_rrf.core.threads import ForkSafeLock, Job

DEFAULT_MODEL = "all-MiniLM-L6-v2"
DEFAULT_DIMENSION = 384
_REGISTERED_NAME = "hybrid-rrf/all-MiniLM-L6-v2-int8"
_TRAINED_LENGTH = 256
_READ_CHARACTERS = 100_000  # beyond any model's window; spares tokenizing the rest
_loading = ForkSafeLock()


class LocalModel:
    """A fastembed model by name. It is downloaded and loaded when it is first used."""

    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        self.name = name

    def documents(self, texts: Sequence[str]) -> list[Any]:
        """A vector for each passage."""
        return _on_every_core(self._model().passage_embed, texts)

    def queries(self, texts: Sequence[str]) -> list[Any]:
        """A vector for each query."""
        return _on_every_core(self._model().query_embed, texts)

    def _model(self) -> Any:
        with _loading:
            return _load(self.name)


def check_name(name: str) -> None:
    """Refuse a model that fastembed does not have, without downloading anything."""
    if name != DEFAULT_MODEL and name.lower() not in map(str.lower, known := _known_models()):
        near = get_close_matches(name, [DEFAULT_MODEL, *known], cutoff=0)
        raise ValueError(f"fastembed has no model {name!r}. The nearest names are {near}.")


def _known_models() -> list[str]:
    from fastembed import TextEmbedding

    return [model["model"] for model in TextEmbedding.list_supported_models()]


def _on_every_core(embed: Callable[[list[str]], Any], texts: Sequence[str]) -> list[Any]:
    """One text a call, and a thread a core.

    That wastes nothing on padding, and keeps a vector from depending on its batch, which it
    would under int8 scaling.
    """
    vectors: list[Any] = [None] * len(texts)
    waiting = iter(range(len(texts)))

    def work() -> None:
        try:
            for at in waiting:
                [vectors[at]] = embed([texts[at][:_READ_CHARACTERS]])
        finally:
            list(waiting)  # on an error or Ctrl-C, the other threads stop too

    helpers = [Job(work).start() for _ in range(min(_cores(), len(texts)) - 1)]
    work()
    for helper in helpers:
        helper.result()
    return vectors


@cache
def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _load(name: str) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    folder = os.environ.get("FASTEMBED_CACHE_PATH") or str(
        platformdirs.user_cache_path("hybrid-rrf") / "models"
    )
    if name != DEFAULT_MODEL:
        return TextEmbedding(name, cache_dir=folder, threads=1)
    if _REGISTERED_NAME not in _known_models():
        TextEmbedding.add_custom_model(
            _REGISTERED_NAME,
            pooling=PoolingType.MEAN,
            normalization=True,
            sources=ModelSource(hf="Xenova/all-MiniLM-L6-v2"),
            dim=DEFAULT_DIMENSION,
            model_file="onnx/model_quantized.onnx",
        )
    model: Any = TextEmbedding(_REGISTERED_NAME, cache_dir=folder, threads=1)
    model.model.tokenizer.enable_truncation(max_length=_TRAINED_LENGTH)
    return model
