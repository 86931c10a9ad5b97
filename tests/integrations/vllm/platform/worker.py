import contextlib

from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker


class PlainWorker(CPUWorker):
    """vLLM's CPU worker, without its calls into the compiled extension."""

    def __init__(self, *args, **kwargs):
        Worker.__init__(self, *args, **kwargs)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()
