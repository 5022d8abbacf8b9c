"""The objects that public functions return, with their formatting and serialization."""
