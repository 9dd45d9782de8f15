"""How chunks, filters and searches are written for OpenSearch."""
