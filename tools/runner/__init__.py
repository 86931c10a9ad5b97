"""`scripts/check-runner`: the plugin on whole engines of vllm-gaudi, on the emulator."""
