"""Users' files and in-memory data, turned into batches."""
