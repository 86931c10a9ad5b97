"""The host's part of a whole step of vllm-gaudi."""
