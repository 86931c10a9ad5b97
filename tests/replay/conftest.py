import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch.inference_mode(), torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
        yield
