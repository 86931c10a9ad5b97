import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from hpu_tp.errors import InputError
from hpu_tp.launch.ranks import Deadline, Ranks
from tests.checks.waiting import is_gone, wait_for

RUN = [sys.executable, "-m", "hpu_tp", "run"]


@pytest.fixture
def script(tmp_path):
    def write(source, name="job.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return str(tmp_path / name)

    return write


def run(*args, **env):
    return subprocess.run([*RUN, *args], capture_output=True, text=True, timeout=120, env={**os.environ, **env})


def test_a_script_sees_what_it_would_under_torchrun(script, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script("VALUE = 7", "neighbour.py")
    path = script("""
        import json, os, sys
        import neighbour
        __builtins__.print = None
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR OMP_NUM_THREADS".split()
        facts = [__name__, __file__, sys.argv, sys.path[0], "torch" in sys.modules, neighbour.VALUE]
        sys.stdout.write(json.dumps([*(os.environ[name] for name in names), *facts]) + "\\n")
    """)
    options = ["--nproc", "9", "--help", "--", "two words"]
    result = run("--nproc", "2", path, *options)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(map(json.loads, result.stdout.splitlines())) == [
        [rank, rank, "2", "2", "127.0.0.1", "1", "__main__", path, [path, *options], str(tmp_path), False, 7]
        for rank in "01"
    ]


def test_a_script_saved_with_a_bom_and_crlf_runs(tmp_path):
    (tmp_path / "é x.py").write_bytes("\ufeffprint('é')\r\n".encode())
    assert Ranks([str(tmp_path / "é x.py")], nproc=1, emulate=False, capture=True).run().stdout == ("é\n",)


def test_runs_a_module_with_added_variables_and_captures_each_rank(script, tmp_path):
    script("import os, sys; print(os.environ['RANK'], sys.argv[1]); print(os.environ['ADDED'], file=sys.stderr)")
    polls = []
    env = {"ADDED": "yes", "PYTHONPATH": str(tmp_path)}
    ranks = Ranks(["-m", "job", "a"], nproc=2, emulate=False, env=env, capture=True)
    [outcome] = ranks.watch(Deadline(), pause_if=lambda: polls.append(1))
    assert (outcome.ok, outcome.stdout, outcome.stderr) == (True, ("0 a\n", "1 a\n"), ("yes\n", "yes\n"))
    assert polls


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        (["missing.py"], {}, "cannot read the script 'missing.py'"),
        (["."], {}, "cannot read the script '.'"),
        (["--nproc", "0"], {}, "cannot start 0 ranks"),
        (["--nproc", "5000"], {}, "cannot start 5000 ranks"),
        (["--timeout", "0"], {}, "a timeout of 0 is not valid"),
        (["--timeout", "nan"], {}, "a timeout of nan is not valid"),
        ([], {"HPU_TP_MODE": "fast"}, "HPU_TP_MODE='fast' is not valid"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(script, options, env, message):
    result = run(*options, script("print('started')"), **env)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"hpu-tp: {message}")
    assert result.stderr.count("\n") == 1


def test_an_input_error_in_one_rank_is_the_launchers(script):
    path = script("""
        import os, time
        from hpu_tp.errors import InputError
        if os.environ["RANK"] == "1":
            raise InputError("3 does not divide 8 heads: use 2")
        time.sleep(600)
    """)
    with pytest.raises(InputError, match=r"^3 does not divide 8 heads: use 2$"):
        Ranks([path], nproc=2, emulate=False).run()
    result = run("--nproc", "2", path)
    assert (result.returncode, result.stderr) == (2, "hpu-tp: 3 does not divide 8 heads: use 2\n")


FAMILY = """
    import os, pathlib, signal, subprocess, sys, time
    folder, rank = pathlib.Path(sys.argv[1]), os.environ["RANK"]
    signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[2] == "SIGKILL" else signal.SIG_DFL)
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.run("sleep 600 >/dev/null & echo $!", shell=True, stdout=-1, start_new_session=True)
    for pid in (os.getpid(), os.getppid(), child.pid, int(daemon.stdout)):
        (folder / f"{pid}.pid").touch()
    if sys.argv[2] == "finish":
        sys.exit()
    if rank == "1":
        os.kill(os.getpid(), signal.SIGSTOP)
    while not (sys.argv[2] == "crash" and len(list(folder.glob("*.pid"))) == 7):
        time.sleep(0.05)
    raise OSError("disk full")
"""


@pytest.mark.parametrize(
    ("end", "status"), [("finish", 0), ("crash", 1), ("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -signal.SIGKILL)]
)
def test_leaves_no_process_and_no_file_behind(script, tmp_path, end, status):
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [*RUN, "--nproc", "2", script(FAMILY), tmp_path, end],
        env={**os.environ, "TMPDIR": str(scratch)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        try:
            wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 7)
            if end.startswith("SIG"):
                os.killpg(launcher.pid, getattr(signal, end))
            assert launcher.wait(60) == status
        finally:
            launcher.kill()
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    if end == "SIGKILL":
        wait_for(lambda: all(map(is_gone, pids)) and not list(scratch.iterdir()))
    assert all(map(is_gone, pids))
    assert not list(scratch.iterdir())


def test_a_gloo_job_listens_on_loopback_only(script):
    path = script("""
        import os, psutil, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.tensor([1.0, 10.0]) * (dist.get_rank() + 1)
        dist.all_reduce(x)
        launcher = psutil.Process().parent().parent()
        job = [launcher, *launcher.children(recursive=True)]
        listeners = [c.laddr for process in job for c in process.net_connections() if c.status == "LISTEN"]
        has_store = int(os.environ["MASTER_PORT"]) in [address.port for address in listeners]
        os.write(1, f"{x.tolist()} {has_store} {set(address.ip for address in listeners)}\\n".encode())
        dist.barrier()
    """)
    result = run("--nproc", "2", path)
    assert (result.returncode, result.stdout) == (0, "[3.0, 30.0] True {'127.0.0.1'}\n" * 2), result.stderr


def test_a_hang_on_the_emulator_is_explained_and_flags_set_by_the_script_count(script):
    path = script("""
        import os, time
        os.environ["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "false"
        import torch, torch.distributed as dist, habana_frameworks.torch
        from hpu_tp import bridge
        dist.init_process_group("hccl")
        print(bridge.state())
        for step in range(3):
            if (dist.get_rank(), step) == (1, 2):
                time.sleep(600)
            x = torch.ones(4, device="hpu")
            dist.all_reduce(x)
            x.cpu()
    """)
    result = run("--emulate", "--nproc", "2", "--timeout", "1", path)
    assert (result.returncode, result.stdout.count("State.LAZY"), "COLLECTIVES" in result.stdout) == (1, 2, False)
    assert " s: rank 1 fell out of step\nrank 1 has not issued collective 3 of hccl group" in result.stderr
    assert f"rank 0: all_reduce float32[4] at {path}:12" in result.stderr
    assert f"{path}:10 in <module>: time.sleep(600)" in result.stderr
