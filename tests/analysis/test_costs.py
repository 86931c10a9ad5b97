import pytest

from hpu_tp.analysis import costs
from hpu_tp.models.qk_factor import strip_shapes
from hpu_tp.models.qk_norm import QkNorm
from hpu_tp.plans.probe_file import Costs
from hpu_tp.settings import Settings


def test_the_default_thresholds_are_the_models():
    assert Settings().isolate_bytes == costs.isolate_bytes(costs.Rates())
    least = costs.qk_norm_tokens(costs.Rates(), costs.BF16_BYTES, keeps_break=False)
    assert Settings().qk_norm_tokens == QkNorm.max_replicated_tokens == least


@pytest.mark.parametrize(("break_us", "expected"), [(1.0, 2**19), (1.048576, 2**20), (155, 2**27), (1e-9, 0)])
def test_isolating_pays_while_its_copy_is_quicker_than_the_break(break_us, expected):
    assert costs.isolate_bytes(costs.Rates(break_us=break_us, copy_gb_per_s=1000)) == expected


def test_the_models_weights_are_those_of_the_factor():
    shapes = strip_shapes(48 * 128, 3072) + strip_shapes(8 * 128, 3072)
    assert sum(rows * columns for rows, columns in shapes) == costs.FACTOR_WEIGHTS


def test_replication_costs_its_reading_and_then_its_arithmetic():
    # The factor has 9,043,968 weights: in bf16 18 MB at 2 TB/s, and for each token 18 MFLOP at 100 TFLOP/s.
    rates = costs.Rates(break_us=30, all_reduce_us=9, copy_gb_per_s=1000, matmul_tflops=100)
    assert costs.replication_us(rates, 1, costs.BF16_BYTES) == pytest.approx(9.04, abs=0.01)
    assert costs.replication_us(rates, 1000, costs.BF16_BYTES) == pytest.approx(180.88, abs=0.01)
    assert costs.qk_norm_tokens(rates, costs.BF16_BYTES) == 128
    assert costs.qk_norm_tokens(rates, costs.FP8_BYTES) == 256
    assert costs.qk_norm_tokens(rates, costs.BF16_BYTES, keeps_break=False) == 0


def test_what_a_probe_could_not_time_is_left_to_the_defaults():
    found = Costs(launch_us=40, all_reduce_us=70, copy_gb_per_s=0)
    assert costs.measured_rates(found) == {"break_us": 40, "all_reduce_us": 70}
    assert costs.measured_rates(Costs()) == {}
