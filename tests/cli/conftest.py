import sys

import psutil
import pytest

from hpu_tp.cli import app


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hpu-tp", *map(str, arguments)])
        before = set(psutil.Process().children(recursive=True))
        with pytest.raises(SystemExit) as exited:
            app.main()
        assert set(psutil.Process().children(recursive=True)) <= before
        return exited.value.code, *capsys.readouterr()

    return run
