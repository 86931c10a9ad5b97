# These need vLLM's own environment: scripts/test-vllm runs them.
collect_ignore = ["vllm"]
