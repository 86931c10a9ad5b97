"""`hpu-tp doctor`: what is wrong with the flags, the host, the plan and vLLM. It imports neither bridge nor vLLM."""
