"""Postgres with pgvector. The stores' own queries stop short under an index, so we write SQL."""
