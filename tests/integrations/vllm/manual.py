"""The commands that the manual gives a vLLM user."""

import re

from tests.integrations.vllm.processes import ROOT


def vllm_commands(page="README.md"):
    """The lines of the page's one shell block that starts a server."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if "vllm serve" in block]
    return block.splitlines()
