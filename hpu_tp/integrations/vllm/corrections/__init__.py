"""One file for each fault of vllm-gaudi that the plugin corrects, in every mode. `table.py` lists them."""
