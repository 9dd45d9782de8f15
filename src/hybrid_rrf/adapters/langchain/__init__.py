"""LangChain's retrievers and runnables as legs."""
