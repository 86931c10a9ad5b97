"""The emulator's launches against those that were traced on Gaudis. docs/emulator.md gives the sources."""

import pytest

from tools.runner.checkpoints import LAYERS, TinyModel


@pytest.mark.parametrize(("mode", "published", "ours"), [(None, 370, 369), ("safe", 299, 297)])
def test_a_step_of_72_layers(engine, own_engine, mode, published, ours):
    """The published model is another MoE, so the few launches around its layers may differ."""
    shallow = own_engine(mode=mode, model=TinyModel(layers=1)).decode_step()
    deep = engine(mode=mode).decode_step()
    per_layer = (deep.launches - shallow.launches) / (LAYERS - 1)

    assert shallow.launches + 71 * per_layer == ours
    assert per_layer == published // 72


def test_an_all_reduce_with_its_break_takes_two_launches(engine, own_engine):
    fused = own_engine(qk_norm="fused").decode_step()
    adaptive = engine().decode_step()

    assert (fused.launches - adaptive.launches) / (fused.collectives - adaptive.collectives) == round(322 / 162)
