"""How to talk to a Chroma collection. The adapters and the index's store share it."""
