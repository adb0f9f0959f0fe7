"""The estimate of the time that a long job has left."""

from types import SimpleNamespace

from lightning_tasks.core import console


def test_the_pace_counts_neither_what_was_done_before_nor_all_of_an_early_pause(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    heartbeat = console.Heartbeat("row", 10_000)
    for seconds, done in ((20, 1000), (120, 1200), (320, 1201), (420, 9990)):
        clock.now = seconds
        heartbeat(done)
    assert capsys.readouterr().out.splitlines() == [
        "row 1,000/10,000",
        "row 1,200/10,000  about 1 h 13 min left",
        "row 1,201/10,000  about 1 h 31 min left",
        "row 9,990/10,000",
    ]
