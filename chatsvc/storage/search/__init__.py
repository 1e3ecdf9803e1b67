"""The full-text index, which both search and recall use."""
