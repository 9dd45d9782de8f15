"""One corpus behind a lexical and a semantic leg."""
