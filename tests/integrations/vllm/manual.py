"""The commands that the manual gives a vLLM user."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def vllm_commands(page="README.md"):
    """The lines of the page's one shell block that starts a server."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if "vllm serve" in block]
    return block.splitlines()
