"""A shop with an assistant. docs/tutorial.md builds it step by step, and `make example` runs it."""
