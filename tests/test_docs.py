"""The README and the pages that no other test runs."""

import re
import shlex
import shutil

import msgspec
import pytest

from hpu_tp.integrations.vllm.corrections.table import FAULTS
from hpu_tp.plans.plan_file import load_plan
from hpu_tp.settings import PREFIX, Settings, given_values
from tests import manual
from tests.commands import ROOT, finished, output_of

PAGES = [*ROOT.glob("*.md"), ROOT / "env/README.md", ROOT / "benchmarks/README.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_command(command, folder):
    return output_of(*shlex.split(command), cwd=folder)


def test_the_settings_page_lists_every_variable_with_its_default():
    rows = dict(
        re.findall(r"^\| `(HPU_TP_\w+)` \| `?(\w+)`? \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    )
    assert list(rows) == [PREFIX + field.name.upper() for field in msgspec.structs.fields(Settings)]
    assert Settings(**given_values({name: text for name, text in rows.items() if text != "unset"})) == Settings()


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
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


def test_the_page_on_vllm_has_the_table_of_corrections():
    rows = [f"| `{fault.part}` | {' | '.join(fault[1:])} |" for fault in FAULTS]
    assert re.findall(r"^\| `.*", manual.section("vllm", "Corrections"), re.MULTILINE) == rows


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]) <= 14_000


def test_the_communicator_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(blocks("docs/python.md", "python")[0])
    assert run_command("hpu-tp run --emulate --nproc 2 example.py", tmp_path).count("torch.Size([2, 8])") == 2


def test_tune_takes_a_command_that_starts_its_own_ranks(tmp_path):
    """torchrun's store listens on every interface, so it gets a network of its own, with only a loopback."""
    private_network = ["unshare", "--net", "--map-root-user", "bash", "-ec"]
    if not shutil.which("unshare") or finished(*private_network, "ip link set lo up").returncode:
        pytest.skip("this user cannot make a network namespace")
    shutil.copy(ROOT / "tests/checks/small_program.py", tmp_path / "program.py")
    [command] = re.findall(r"^hpu-tp tune -- torchrun .*", (ROOT / "docs/tools.md").read_text(), re.MULTILINE)
    command = command.replace("tune", "tune --emulate --no-stock --repeats 1", 1)
    output_of(*private_network, f"ip link set lo up; {command}", cwd=tmp_path)
    assert [site.verdict for site in load_plan(tmp_path / "plan.json").sites.values()] == ["isolate"] * 2
