"""Slows down the reading of models' streams when this process is short of CPU.

Passing on a piece of a reply costs about the same, however many tokens it holds. So a busy process waits a little
between reads, and gets several tokens from each. The replies end on time, and CPU is left for the turns that begin.
"""

import time

SAMPLE_SECONDS = 0.05
# A process counts as busy if a thread that is due has to wait this long for its turn.
BUSY_LAG_SECONDS = 0.02
RISE_SECONDS, DECAY = 0.03, 0.97
# A few streams cost too little to be worth slowing down.
MAX_SECONDS_PER_STREAM, MAX_SECONDS = 0.001, 1.0


class Pace:
    """The wait between two reads of one stream. It is 0 until `adjust` finds the process busy."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._adjusted_at = time.monotonic()

    def adjust(self, streams: int) -> None:
        """Call it every `SAMPLE_SECONDS`. How late the call comes shows how busy the process is."""
        last, self._adjusted_at = self._adjusted_at, time.monotonic()
        is_busy = self._adjusted_at - last > SAMPLE_SECONDS + BUSY_LAG_SECONDS
        seconds = self.seconds + RISE_SECONDS if is_busy else self.seconds * DECAY
        self.seconds = min(seconds, streams * MAX_SECONDS_PER_STREAM, MAX_SECONDS) if seconds > BUSY_LAG_SECONDS else 0


pace = Pace()
