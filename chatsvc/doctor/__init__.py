"""Checks a set-up for mistakes that would otherwise go unnoticed, such as the wrong template for a model."""
