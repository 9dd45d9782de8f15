"""Embedding models that run in this process, through fastembed."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import numpy as np
import platformdirs

from hybrid_rrf.core.concurrency import ForkSafeLock

Embed = Callable[[list[str]], Any]

DEFAULT_MODEL = "all-MiniLM-L6-v2"
_REGISTERED_NAME = "hybrid-rrf/all-MiniLM-L6-v2-int8"
_DIMENSION, _TRAINED_LENGTH = 384, 256
MAX_CHARACTERS = 200_000
_TOO_LONG = f"Only a text's first {MAX_CHARACTERS:,} characters are embedded. Split it into chunks."
# Windows are made of pieces that end at a space, where the text has any.
_PIECE = re.compile(r"(?s).{1,40}(?!\S)|.{1,40}")
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_loading = ForkSafeLock()

# What goes before a query and before a passage, by part of a model's name. fastembed adds neither.
_SEARCH = "Represent this sentence for searching relevant passages: "
_INSTRUCT = "Instruct: Given a web search query, retrieve relevant passages that answer the query"
_PREFIXES = {
    r"\be5-": ("query: ", "passage: "),
    r"nomic-embed-text": ("search_query: ", "search_document: "),
    r"arctic-embed|mxbai-embed|bge-\w+-en$": (_SEARCH, ""),
    r"embeddinggemma": ("task: search result | query: ", "title: none | text: "),
    r"qwen3-embedding|papr-embed": (f"{_INSTRUCT}\nQuery:", ""),
    r"stella-en": (f"{_INSTRUCT}.\nQuery: ", ""),
}


class LocalModel:
    """A fastembed model by name. It is downloaded and loaded when it is first used.

    `prefixes=False` leaves out what the model expects before a query or a passage.
    """

    def __init__(self, name: str = DEFAULT_MODEL, prefixes: bool = True) -> None:
        self.name = name
        self.query_prefix, self.passage_prefix = prefixes_of(name) if prefixes else ("", "")

    def documents(self, texts: Sequence[str]) -> list[Any]:
        return self._vectors(self._model().passage_embed, self.passage_prefix, texts)

    def queries(self, texts: Sequence[str]) -> list[Any]:
        return self._vectors(self._model().query_embed, self.query_prefix, texts)

    def windows(self, text: str, prefix: str) -> list[str]:
        """The text, cut into as few parts as the model can read whole."""
        tokenizer = self._model().model.tokenizer

        def tokens(part: str) -> int:
            return int(sum(tokenizer.encode(part).attention_mask))

        limit = tokenizer.truncation["max_length"]
        if tokens(prefix + text) < limit:
            return [text]
        special, room = tokens(""), limit - tokens(prefix)
        windows, used = [""], 0
        for piece in _PIECE.findall(text):
            size = tokens(piece) - special
            if used and used + size > room:
                windows.append("")
                used = 0
            windows[-1] += piece
            used += size
        return windows

    def _vectors(self, embed: Embed, prefix: str, texts: Sequence[str]) -> list[Any]:
        """One text a call, and a thread a core.

        That wastes nothing on padding, and keeps a vector from depending on its batch, which it
        would under int8 scaling.
        """
        if len(texts) == 1:
            return [self._vector(embed, prefix, texts[0])]
        with ThreadPoolExecutor(_CORES) as pool:
            return list(pool.map(partial(self._vector, embed, prefix), texts))

    def _vector(self, embed: Embed, prefix: str, text: str) -> Any:
        """A text's vector. That of a long text is the mean of its windows', by their lengths."""
        if len(text) > MAX_CHARACTERS:
            warnings.warn(_TOO_LONG, stacklevel=1)
        text = text[:MAX_CHARACTERS].encode(errors="replace").decode()  # PDFs leave lone surrogates
        windows = self.windows(text, prefix)
        vectors = [vector for window in windows for vector in embed([prefix + window])]
        if len(vectors) == 1:
            return vectors[0]
        mean = np.average(vectors, axis=0, weights=[len(window) for window in windows])
        # Averaging shortens a vector, and that would distort a search by distance.
        stretch = np.linalg.norm(vectors, axis=1).mean() / (np.linalg.norm(mean) or 1)
        return (mean * stretch).astype(vectors[0].dtype)

    def _model(self) -> Any:
        with _loading:
            return _load(self.name)


def prefixes_of(name: str) -> tuple[str, str]:
    """What a model was trained to find before a query, and before a passage."""
    found = (pair for part, pair in _PREFIXES.items() if re.search(part, name, re.IGNORECASE))
    return next(found, ("", ""))


def check_name(name: str) -> None:
    """Refuse a model that fastembed does not have, without downloading anything."""
    if name != DEFAULT_MODEL and name.lower() not in map(str.lower, known := _known_models()):
        near = get_close_matches(name, [DEFAULT_MODEL, *known], cutoff=0)
        raise ValueError(f"fastembed has no model {name!r}. The nearest names are {near}.")


def _known_models() -> list[str]:
    from fastembed import TextEmbedding

    return [model["model"] for model in TextEmbedding.list_supported_models()]


@cache
def _load(name: str) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    ours = platformdirs.user_cache_path("hybrid-rrf") / "models"
    folder = os.environ.get("FASTEMBED_CACHE_PATH") or str(ours)
    check_name(name)
    is_default = name == DEFAULT_MODEL
    if is_default and _REGISTERED_NAME not in _known_models():
        TextEmbedding.add_custom_model(
            _REGISTERED_NAME,
            pooling=PoolingType.MEAN,
            normalization=True,
            sources=ModelSource(hf="Xenova/all-MiniLM-L6-v2"),
            dim=_DIMENSION,
            model_file="onnx/model_quantized.onnx",
        )
    try:
        model: Any = TextEmbedding(_REGISTERED_NAME if is_default else name, folder, threads=1)
    except (OSError, ValueError) as error:
        raise OSError(
            f"The model {name!r} could not be downloaded, or loaded from {folder}. Without a "
            "network, use it once on a machine that has one, copy that machine's model folder "
            "here, and name the copy in FASTEMBED_CACHE_PATH. Or give another `embedding`, or "
            f"None for lexical search alone. The cause: {error}"
        ) from error
    if is_default:
        model.model.tokenizer.enable_truncation(max_length=_TRAINED_LENGTH)
    return model
