"""Embedding models: one face for every kind, and those that run in this process."""
