"""Filters: the tree and what it means, its spellings, and its translation for a store."""
