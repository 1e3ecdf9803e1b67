"""The life of a turn, and the upkeep of a session's memory. Start reading at `pipeline`."""
