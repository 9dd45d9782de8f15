"""Lexical search: text analysis, postings and BM25."""
