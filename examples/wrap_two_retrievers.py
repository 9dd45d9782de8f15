"""Fuse a rank-bm25 retriever and a Chroma retriever. Needs the `chroma` extra."""

from pathlib import Path

from langchain_chroma import Chroma
from langchain_core.documents import Document

from hybrid_rrf import HybridRRFRetriever
from hybrid_rrf.langchain import LocalEmbeddings, RankBM25Retriever

pages = sorted(Path(__file__).with_name("knowledge_base").glob("*.md"))
documents = [Document(page.read_text(encoding="utf-8"), id=page.name) for page in pages]

retriever = HybridRRFRetriever(
    retrievers={
        "bm25": RankBM25Retriever.from_documents(documents),
        "chroma": Chroma.from_documents(documents, LocalEmbeddings()).as_retriever(),
    },
    k=3,
)

for query in ("ERR_CACHE_STALE", "the app keeps showing yesterday's data"):
    print(query)
    for document in retriever.invoke(query):
        ranks = {leg: vote["rank"] for leg, vote in document.metadata["rrf_legs"].items()}
        print(f"  {document.id:20} {ranks}  ({document.metadata['rrf_notice']})")
