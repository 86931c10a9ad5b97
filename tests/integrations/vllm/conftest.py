import functools

import pytest

from tests.integrations.vllm import checkpoints, processes

processes.prepare_environment()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Call it with the arguments of `checkpoints.make`. Each checkpoint is made once."""
    return functools.cache(lambda **options: checkpoints.make(tmp_path_factory.mktemp("model"), **options))


@pytest.fixture(scope="session", autouse=True)
def _preloaded():
    from tests.integrations.vllm import engines

    engines.preload()
