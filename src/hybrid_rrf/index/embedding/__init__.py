"""Embedding models, and the check that one made a store's vectors."""
