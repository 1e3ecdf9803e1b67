"""A small model that runs inside the process. It needs the `local` extra."""
