"""Read users' files: documents to search, and tables of records or queries."""
