"""LlamaIndex's retrievers as legs."""
