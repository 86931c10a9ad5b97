import pytest
import torch

from hpu_tp.replay.snapshots import CAN_WATCH


@pytest.fixture(autouse=True)
def fresh_dynamo():
    if not CAN_WATCH:
        pytest.skip("this Python cannot replay")
    torch.compiler.reset()
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
        yield
