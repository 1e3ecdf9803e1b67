"""What a session remembers: the window of recent turns, a summary of older ones, and recall of passages from them."""
