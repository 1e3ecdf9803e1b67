"""Knowledge collections: filling them, and searching them for a turn."""
