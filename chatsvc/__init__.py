"""The conversation layer between a web frontend and any language model."""
