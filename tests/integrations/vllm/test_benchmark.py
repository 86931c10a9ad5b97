import gc
import sys

from benchmarks import vllm_decode


def test_the_benchmark_times_both_variants_and_writes_its_page(monkeypatch, tmp_path):
    page = tmp_path / "performance.md"
    monkeypatch.setattr(sys, "argv", ["vllm_decode", "--markdown", str(page), "--layers", "1", "--rounds", "1"])
    monkeypatch.setattr(vllm_decode.processes, "prepare_environment", lambda: None)  # The tests have done so.
    monkeypatch.setattr(gc, "unfreeze", lambda: None)  # Later engines start sooner with the heap frozen.
    vllm_decode.main()

    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.read_text().splitlines() if "|" in line]
    assert [(row[0], row[2]) for row in rows[2:4]] == [("plugin off", "5"), ("hpu_tp safe, adaptive", "4")]
    assert rows[-1][2] == "at least 1.15"
