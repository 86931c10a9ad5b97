import sys

import pytest

from tests.cli.test_verify import STAND_IN, run  # noqa: F401


@pytest.mark.parametrize(
    ("wire", "error", "status", "told"),
    [
        ("bf16", 2**-8, 0, "with bf16 on the wire agrees with stock: relative error 3.9e-03 (limit 0.03)"),
        ("bf16", 2**-4, 1, "beyond the tolerance of 0.03"),
        ("native", 2**-8, 1, "FAILED  mode auto matches mode off"),
    ],
)
def test_verify_holds_the_bf16_wire_to_a_tolerance(run, monkeypatch, wire, error, status, told):  # noqa: F811
    monkeypatch.setenv("HPU_TP_WIRE", wire)
    program = STAND_IN + f"join(mode); print(1.0 if mode == 'off' else {1 + error})"
    actual, out, _ = run("verify", "--mode", "auto", "--repeats", 1, "--", sys.executable, "-c", program)
    assert (actual, told in out) == (status, True), out
