"""The `hybrid-rrf` command."""
