"""The life of a turn. Start reading at `pipeline.py`."""
