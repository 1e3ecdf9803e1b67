"""The record over all users: queries, statistics, export, import and erasure."""
