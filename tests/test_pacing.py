from types import SimpleNamespace

from chatsvc.pacing import MAX_SECONDS, SAMPLE_SECONDS, Pace


def test_streams_slow_down_only_while_there_are_many_and_the_process_lags(monkeypatch):
    def after(samples, lag, streams):
        for _ in range(samples):
            clock.now += SAMPLE_SECONDS + lag
            pace.adjust(streams)
        return pace.seconds

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("chatsvc.pacing.time", clock)
    pace = Pace()
    assert after(100, lag=0.001, streams=2000) == 0
    assert after(100, lag=0.2, streams=10) <= 0.01
    assert 0 < after(3, lag=0.2, streams=2000) < after(100, lag=0.2, streams=2000) == MAX_SECONDS
    assert after(200, lag=0.001, streams=2000) == 0
