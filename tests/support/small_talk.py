"""Turns that say nothing, to push others out of the window."""

FILLER = [
    (f"Tell me about topic {n}, thanks. 今天聊点别的。", f"Here is some text on topic {n}. 好的。") for n in range(60)
]
