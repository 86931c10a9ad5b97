"""Usage: _install_gaudi.py CHECKOUT FOLDER

Prints a folder for PYTHONPATH in which that checkout of vllm-gaudi is installed, with the entry points of its setup.py.
pip would write into the checkout, and could keep only one in an environment.
"""

import ast
import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path


def install(checkout: Path, folder: Path) -> Path:
    setup = (checkout / "setup.py").read_text(encoding="utf-8")
    version = os.environ.get("SETUPTOOLS_SCM_PRETEND_VERSION") or "0.0.0"  # As its setup.py does without a tag.
    site = folder / f"site-{hashlib.sha256(repr((checkout, setup, version)).encode()).hexdigest()[:12]}"
    if site.is_dir():
        return site
    keywords = {node.arg: node.value for node in ast.walk(ast.parse(setup)) if isinstance(node, ast.keyword)}
    groups = ast.literal_eval(keywords["entry_points"])
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        metadata = Path(scratch, "site", f"vllm_gaudi-{version}.dist-info")
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm_gaudi\nVersion: {version}\n")
        sections = ["\n".join([f"[{group}]", *points, ""]) for group, points in groups.items() if group != "pytest11"]
        (metadata / "entry_points.txt").write_text("".join(sections))
        (metadata.parent / "vllm_gaudi").symlink_to(checkout / "vllm_gaudi")
        with contextlib.suppress(OSError):  # Another run may have been first.
            metadata.parent.rename(site)
    return site


print(install(Path(sys.argv[1]).resolve(), Path(sys.argv[2])))
