"""scripts/upstream, with a server on loopback in GitHub's place."""

import functools
import http.server
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from tests.commands import ROOT

COMMIT = "091bbadda10bee4fd3f6d0efc1844d2610dd2707"


class RedirectingAsGitHub(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != f"/vllm-project/vllm-gaudi/archive/{COMMIT}.tar.gz":
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", "/vllm-gaudi-091bbad.tar.gz")
        return self.end_headers()


@pytest.fixture
def archive(tmp_path):
    package = tmp_path / f"vllm-gaudi-{COMMIT}" / "vllm_gaudi"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("pinned")
    return Path(shutil.make_archive(tmp_path / "served" / "vllm-gaudi-091bbad", "gztar", tmp_path, package.parent.name))


@pytest.fixture
def upstream(tmp_path, archive):
    """Runs a copy of the script, which has unpacked nothing yet."""
    (scripts := tmp_path / "a checkout" / "scripts").mkdir(parents=True)
    command = [shutil.copy(ROOT / "scripts/upstream", scripts), "vllm-gaudi"]
    handler = functools.partial(RedirectingAsGitHub, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path / "home"),
            "HPU_UPSTREAM_URL": f"http://127.0.0.1:{server.server_port}",
        }
        yield lambda **more: subprocess.run(command, env=env | more, capture_output=True, text=True, timeout=60)
        server.shutdown()


def source_in(done):
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip(), "vllm_gaudi/__init__.py").read_text()


def test_it_downloads_once(upstream, archive):
    assert source_in(upstream()) == "pinned"
    archive.unlink()
    assert source_in(upstream()) == "pinned"


@pytest.mark.parametrize(
    ("folder", "variables"),
    [
        ("given", {"HPU_UPSTREAM": "given"}),
        ("home/.cache/hpu_tp/upstream", {}),
        ("home/.cache/hpu_tp/upstream", {"HPU_UPSTREAM": "empty"}),
        ("cache/hpu_tp/upstream", {"XDG_CACHE_HOME": "cache"}),
    ],
)
def test_a_saved_archive_takes_the_place_of_the_download(upstream, archive, tmp_path, folder, variables):
    (tmp_path / folder).mkdir(parents=True)
    archive.rename(tmp_path / folder / archive.name)
    assert source_in(upstream(**{name: str(tmp_path / path) for name, path in variables.items()})) == "pinned"


def test_the_given_folder_comes_before_the_cache(upstream, archive, tmp_path):
    cache = tmp_path / "home/.cache/hpu_tp/upstream"
    cache.mkdir(parents=True)
    (cache / archive.name).write_text("no archive")
    assert source_in(upstream(HPU_UPSTREAM=str(archive.parent))) == "pinned"


@pytest.mark.parametrize(("kept_bytes", "message"), [(None, "cannot download .*404"), (60, "not a whole archive")])
def test_a_failed_download_is_named_and_leaves_nothing(upstream, archive, tmp_path, kept_bytes, message):
    archive.write_bytes(archive.read_bytes()[:kept_bytes]) if kept_bytes else archive.unlink()
    done = upstream()

    assert done.returncode == 2 and all(part in done.stderr for part in message.split(".*"))
    assert not list((tmp_path / "a checkout" / ".venv-upstream").iterdir())
