import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hpu_tp.checks.verify.compare import Baseline, closeness
from hpu_tp.checks.verify.outputs import Piece, parse_text, read_file
from hpu_tp.checks.verify.verifier import judge_memory
from hpu_tp.checks.verify.workload import without_secrets

LOGITS = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)


def steps(*arrays):
    return {f"logits {n}": Piece(f"step {n}", array) for n, array in enumerate(arrays, start=1)}


def printed(*texts):
    return [parse_text(text, ordered=False) for text in texts]


def test_one_bit_fails_where_the_baseline_is_exact_and_the_first_step_is_named():
    off = LOGITS.copy()
    off[1, 7] = np.nextafter(off[1, 7], np.float32(9))
    baseline = Baseline(*[steps(LOGITS, LOGITS, LOGITS)] * 2)
    assert baseline.difference(steps(LOGITS, LOGITS, LOGITS)) is None
    assert baseline.difference(steps(LOGITS, off, off)).startswith("step 2: 1 of 150 values differ")


def test_noise_is_allowed_only_in_the_parts_that_showed_it():
    baseline = Baseline(steps(LOGITS, LOGITS), steps(LOGITS + 1e-4, LOGITS))
    assert baseline.difference(steps(LOGITS - 2e-4, LOGITS)) is None
    assert baseline.difference(steps(LOGITS + 1e-2, LOGITS)).startswith("step 1")
    assert baseline.difference(steps(LOGITS * np.nan, LOGITS)).startswith("step 1")
    assert baseline.difference(steps(LOGITS, LOGITS + 1e-5)).startswith("step 2")


def test_a_workload_whose_results_do_not_repeat_cannot_be_judged():
    assert "seed" in Baseline(steps(LOGITS, LOGITS), steps(LOGITS, -LOGITS)).flaw
    assert "seed" in Baseline(*printed("starting\nrank 0 loss 0.31", "starting\nrank 0 loss 0.77")).flaw


def test_a_tensor_of_nan_is_no_result_and_the_bits_of_a_nan_are_no_difference():
    assert "step 2 holds nothing but NaN" in Baseline(*[steps(LOGITS, LOGITS * np.nan)] * 2).flaw
    baseline = Baseline(*[steps(np.array([1.5, np.nan]))] * 2)
    assert (baseline.flaw, baseline.difference(steps(np.array([1.5, -np.nan])))) == (None, None)
    assert baseline.difference(steps(np.array([1.6, np.nan])))
    assert baseline.describe()[1:] == ["with NaN, where no fault can show: step 1"]


def test_the_deliberate_error_is_above_the_noise_and_smaller_for_tokens():
    tokens = steps(np.arange(5))
    assert Baseline(tokens, tokens).corruption_size == 2**-16
    assert Baseline(steps(LOGITS, LOGITS), steps(LOGITS, LOGITS + 1e-3)).corruption_size == 2**-10
    noisy = Baseline(steps(LOGITS), steps(LOGITS + 1e-3))
    assert noisy.difference(steps(LOGITS * (1 + noisy.corruption_size / 2)))


LOG = "INFO 12-31 {clock} rank 0 ready\nrank 1 loss {loss} after {took} s\ntotal {took}s\nsha {sha}\n{more}"


def log(clock="06:22:01", loss="0.5312", took="1.27", sha="12ab9f", more=""):
    return LOG.format(clock=clock, loss=loss, took=took, sha=sha, more=more)


@pytest.mark.parametrize(
    ("text", "difference"),
    [
        (log(clock="07:59:40", took="31.5"), None),
        ("\r\n".join(reversed(log().splitlines())), None),
        (log(more="INFO hpu_tp: mode auto"), None),
        (log(more="INFO hpu_tp replays layers.0, because it is one graph"), None),
        (log(loss="0.5313"), "has 0.5313 in place of 0.5312"),
        (log(loss="nan"), "is missing, and line 2 ('rank 1 loss nan after 1.27 s') is new"),
        (log(sha="12ab9e"), "'sha 12ab9f') is missing"),
        (log(more="MISMATCH"), "'MISMATCH') is new"),
    ],
)
def test_printed_results_count_and_times_and_order_do_not(text, difference):
    first, second, candidate = printed(log(), log(clock="06:22:09", took="1.9"), text)
    found = Baseline(first, second).difference(candidate)
    assert found is None if difference is None else difference in found


def test_everything_that_is_left_out_is_reported():
    more = "hpu_tp: sum 2.5\nin folder {}\nmean nan"
    first, second, candidate, alarmed = printed(
        log(more=more.format("ab")),
        log(took="1.9", more=more.format("cd")),
        log(more=more.format("ef")),
        log(more=more.format("ef") + "\nMISMATCH"),
    )
    baseline = Baseline(first, second)
    assert baseline.describe()[1:] == [
        "left out, for varying between the runs: "
        "line 3 ('total 1.27s'), line 6 ('in folder ab'), line 6 ('in folder cd')",
        "left out, as hpu_tp's own log: line 5 ('hpu_tp: sum 2.5')",
        "compared without the numbers that vary widely: line 2 ('rank 1 loss 0.5312 after 1.27 s')",
        "compared without the time of day: line 1 ('INFO 12-31 06:22:01 rank 0 ready')",
        "with NaN, where no fault can show: line 7 ('mean nan')",
    ]
    assert baseline.difference(candidate) is None
    assert "line 6 ('in folder ef')" in baseline.take_unjudged()[0]
    assert "MISMATCH" in baseline.difference(alarmed)


@pytest.mark.parametrize("last", [np.arange(2000.0), np.arange(2000) * 1j, np.arange(2000).astype(str)])
def test_every_value_of_every_array_in_a_file_counts(tmp_path, last):
    def saved(array):
        with (tmp_path / "out.npy").open("wb") as file:
            np.save(file, LOGITS)
            np.save(file, array)
        return read_file(tmp_path / "out.npy")

    changed = last.copy()
    changed[1000] = changed[0]
    assert Baseline(saved(last), saved(last)).difference(saved(changed))


def test_changed_arithmetic_is_given_torchs_figures():
    changed = LOGITS + np.random.default_rng(1).normal(scale=0.3, size=LOGITS.shape).astype(np.float32)
    p, q = torch.tensor(LOGITS), torch.tensor(changed)
    divergence = torch.nn.functional.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="batchmean")
    shared = sum(len({*a} & {*b}) for a, b in zip(p.topk(5).indices.tolist(), q.topk(5).indices.tolist(), strict=True))
    ok, figures = closeness(steps(LOGITS), steps(changed), 0.1)
    assert not ok
    for figure in (f"error {(p - q).norm() / p.norm():.1e}", f"{shared / 15:.1%}", f"{divergence:.1e}", "step 1"):
        assert figure in figures
    assert closeness(steps(LOGITS), steps(LOGITS + 1e-6), 1e-4)[0]
    assert not closeness(steps(LOGITS), steps(LOGITS * np.nan), 1e-4)[0]


WRITERS = {
    "npy": lambda x, path: np.save(path, x.numpy()),
    "npz": lambda x, path: np.savez(path, x=x.numpy()),
    "safetensors": lambda x, path: save_file({"x": x.bfloat16()}, path),
    "pt": lambda x, path: torch.save({"x": [x, 3], "note": "text"}, path),
    "json": lambda x, path: path.write_text(str(x.tolist())),
    "bin": lambda x, path: path.write_bytes(x.numpy().tobytes()),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_output_files_are_compared_by_their_content(tmp_path, suffix):
    def saved(*values):
        WRITERS[suffix](torch.tensor(values), path := tmp_path / f"out.{suffix}")
        return read_file(path)

    baseline = Baseline(saved(1.5, -2.0), saved(1.5, -2.0))
    assert baseline.flaw is None
    assert baseline.difference(saved(1.5, -2.0)) is None
    assert baseline.difference(saved(-2.0, 1.5))


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors", "pt"])
@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: b"hello"], ids=["cut", "text"])
def test_a_damaged_output_file_gets_one_line(tmp_path, suffix, damage):
    WRITERS[suffix](torch.arange(40.0), path := tmp_path / f"out.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert re.fullmatch("cannot read .*", read_file(path))


def test_a_zero_byte_is_not_taken_for_a_number():
    first, second, candidate = printed("\0 7 \0", "\0 7 \0", "1 7 2")
    assert "is missing" in Baseline(first, second).difference(candidate)


def test_tokens_beside_the_logits_do_not_dilute_their_error(tmp_path):
    def saved(logits):
        np.savez(tmp_path / "logits.npz", scores=logits, tokens=np.arange(150_000, 150_008))
        return read_file(tmp_path / "logits.npz")

    ok, figures = closeness(saved(LOGITS), saved(LOGITS + 0.5), 1e-3)
    assert (ok, f"error {0.5 / np.sqrt(np.square(LOGITS).mean()):.1e}" in figures) == (False, True)


def test_an_output_file_is_never_unpickled(tmp_path):
    torch.save(Baseline({}, {}), tmp_path / "out.pt")
    assert read_file(tmp_path / "out.pt").startswith("cannot read")


@pytest.mark.parametrize(("mib", "flat"), [([100, 300, 301, 302], True), ([100, 300, 310, 320], False)])
def test_memory_may_grow_only_while_warming_up(mib, flat):
    assert judge_memory([np.array([[9, 9], [9, size * 2**20]]) for size in mib])[0] is flat


def test_a_secret_within_a_word_stays_out_of_the_name():
    assert list(without_secrets(["bash", "-c", "serve --api_key S", "-v"])) == ["bash", "-c", "-v"]
