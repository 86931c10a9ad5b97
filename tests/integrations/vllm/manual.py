"""The commands that the manual gives a vLLM user."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def vllm_commands(page="README.md"):
    """The lines of the page's first shell block that starts a server on a Gaudi."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if re.search("^vllm serve MODEL", block, re.MULTILINE)).splitlines()
