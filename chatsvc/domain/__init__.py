"""The data types and errors that every other layer shares. Nothing here does I/O."""
