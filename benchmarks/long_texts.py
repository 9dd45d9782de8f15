"""The built-in model on long texts, through each interface: long_texts.py BEIR_FOLDER"""

import sys
from functools import partial
from pathlib import Path

import data
from timing import seconds

from hybrid_rrf import HybridIndex
from hybrid_rrf.langchain import LocalEmbeddings
from hybrid_rrf.llama_index import LocalEmbedding

LENGTHS, CHARACTERS = (1000, 10_000, 100_000), 400_000
INTERFACES = {
    "`HybridIndex.upsert`": lambda texts: HybridIndex().upsert(texts, progress=False),
    "`LocalEmbeddings`": LocalEmbeddings().embed_documents,
    "`LocalEmbedding`": LocalEmbedding().get_text_embedding_batch,
}

if __name__ == "__main__":
    text = "\n\n".join(row["text"] for row in data.read_lines(Path(sys.argv[1], "corpus.jsonl")))
    rows = []
    for name, embed in INTERFACES.items():
        embed(["load the model"])
        cuts = ([text[at : at + n] for at in range(0, CHARACTERS, n)] for n in LENGTHS)
        rows.append([name, *(f"{seconds(partial(embed, texts)):.1f}" for texts in cuts)])
    data.print_table(
        [f"s for {CHARACTERS:,} characters", *(f"in texts of {n:,}" for n in LENGTHS)], rows
    )
