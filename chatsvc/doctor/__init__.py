"""Checks for the mistakes that otherwise fail in silence."""
