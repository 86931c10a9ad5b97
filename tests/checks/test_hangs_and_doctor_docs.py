import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(page, command, output, id=command)
    for page in (manual.section("tools", heading) for heading in ("Hangs", "doctor"))
    for command, output in re.findall(r"```console\n\$ (.*?)\n(.*?)```", page, re.DOTALL)
]


@pytest.mark.parametrize(("page", "command", "output"), EXAMPLES)
def test_the_example_prints_what_the_page_shows(tmp_path, page, command, output):
    (tmp_path / "env").symlink_to(ROOT / "env")
    for name, source in re.findall(r"`(\w+\.py)`[^`]*```python\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(source)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    result = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    printed = (result.stdout + result.stderr).replace(f"{tmp_path}/", "")
    assert re.sub(r"\d+ s:", "", output) in re.sub(r"\d+ s:", "", printed)
    assert result.returncode == ("out of step" in output)
