"""A third party's retriever and its adapter."""

from hybrid_rrf.adapters import Chunk, Leg, Ranking


class Shelf(list):
    """Titles, which belong to no framework."""


class ShelfLeg(Leg):
    def __init__(self, shelf):
        self.shelf = shelf

    def search(self, request):
        chunks = [Chunk(title, title, {"length": len(title)}) for title in self.shelf]
        return Ranking.of([chunk for chunk in chunks if request.query in chunk.text])


def adapt(retriever):
    return ShelfLeg(retriever) if isinstance(retriever, Shelf) else None
