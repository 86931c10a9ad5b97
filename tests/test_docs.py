"""The README and the pages that no other test runs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from hpu_tp.settings import PREFIX, Settings, given_values

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "env/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_command(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        shlex.split(command), cwd=folder, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_settings_page_lists_every_variable_with_its_default():
    rows = dict(
        re.findall(r"^\| `(HPU_TP_\w+)` \| `?(\w+)`? \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    )
    assert list(rows) == [PREFIX + field.name.upper() for field in msgspec.structs.fields(Settings)]
    assert Settings(**given_values({name: text for name, text in rows.items() if text != "unset"})) == Settings()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_example_runs_and_is_analyzed(tmp_path):
    (tmp_path / "example.py").write_text(blocks("README.md", "python")[0])
    run, analyze = blocks("README.md", "sh")[-1].splitlines()
    assert run_command(run, tmp_path).count("[[10.0, 10.0], [10.0, 10.0]]") == 2
    assert "example.py:11" in run_command(analyze, tmp_path)


def test_the_readme_repeats_the_figures_of_the_demo_page():
    def figures(page):
        return re.findall(r"^\| `(\w+)`.* \| \**(\d+)\** \| (\d+) \|$", (ROOT / page).read_text(), re.MULTILINE)

    assert len(figures("README.md")) == 5
    assert figures("README.md") == figures("docs/minimax-m2.md")


def test_the_communicator_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(blocks("docs/communicator.md", "python")[0])
    assert run_command("hpu-tp run --emulate --nproc 2 example.py", tmp_path).count("torch.Size([2, 8])") == 2
