"""The stores for turns. `writes.py` is the only code that changes a turn's status."""
