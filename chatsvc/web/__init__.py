"""HTTP. Each protocol has a folder, and translates between its own formats and the services below."""
