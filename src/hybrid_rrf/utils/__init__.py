"""Helpers that know nothing of search."""
