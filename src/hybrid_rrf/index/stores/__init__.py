"""Where an index keeps its chunks: in memory, a folder, a vector database or OpenSearch."""
