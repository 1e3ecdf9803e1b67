"""Queries over all users' data, for the admin routes and commands."""
