from types import SimpleNamespace

from hpu_tp.cli import progress


def test_a_log_gets_each_stage_at_once_and_its_details_every_ten_seconds(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.progress_bar() as show:
        show("Running", 1, 4)
        for tokens in range(1, 7):
            clock.now += 4
            show("Running", 1, 4, f"{tokens} of 6 tokens")
        show("Running again", 2, 4)
    assert capsys.readouterr().err.splitlines() == [
        "[##........] Running: 1/4",
        "[##........] Running: 1/4 (3 of 6 tokens)",
        "[##........] Running: 1/4 (6 of 6 tokens)",
        "[#####.....] Running again: 2/4",
    ]
