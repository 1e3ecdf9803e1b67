"""Admins' work over all users' data: queries, statistics, export, import and erasure."""
