"""Model back ends and tokenizers: a prompt in, a stream of text out, then a finish reason and usage."""
