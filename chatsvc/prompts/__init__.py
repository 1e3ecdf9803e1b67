"""Pure functions, with no I/O: from a conversation to a prompt, and from a model's output to a reply."""
