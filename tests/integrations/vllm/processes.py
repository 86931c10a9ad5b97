"""Fresh processes that fork from this one once it has imported vLLM, which takes far longer than starting an engine."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

PLATFORM = Path(__file__).parent / "platform" / "site"
ROOT = Path(__file__).parents[3]

ENVIRONMENT = {
    # Without these four, vLLM addresses outside hosts.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class ProcessFailedError(AssertionError):
    pass


def prepare_environment():
    """Call it before importing vLLM."""
    for name in [name for name in os.environ if name.startswith(("HPU_TP_", "PT_HPU_", "VLLM_"))]:
        del os.environ[name]
    os.environ.update(
        ENVIRONMENT,
        PYTHONPATH=os.pathsep.join([str(PLATFORM), str(ROOT)]),
        VLLM_CACHE_ROOT=str(Path(sys.prefix, "vllm-cache")),
    )
    sys.path.append(str(PLATFORM))


def run_forked(jobs, env, timeout=240):
    """Calls each job in a process of its own. Returns their results, and all that they and their children printed."""
    context = multiprocessing.get_context("fork")
    with tempfile.NamedTemporaryFile("a+") as log:
        pipes = [context.Pipe(duplex=False) for _ in jobs]
        processes = []
        for job, (_, sender) in zip(jobs, pipes, strict=True):
            processes.append(context.Process(target=_serve, args=(job, env, sender, log)))
            processes[-1].start()
            sender.close()
        try:
            return _collect([receiver for receiver, _ in pipes], timeout), Path(log.name).read_text()
        except (ProcessFailedError, EOFError) as error:
            raise ProcessFailedError(f"{Path(log.name).read_text()[-12000:]}\n{error}") from None
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join(10)


def _collect(receivers, timeout):
    deadline, results = time.monotonic() + timeout, {}
    while waiting := [receiver for receiver in receivers if receiver not in results]:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            raise ProcessFailedError(f"no result after {timeout} s")
        for receiver in ready:
            succeeded, results[receiver] = pickle.loads(receiver.recv_bytes())
            if not succeeded:
                raise ProcessFailedError(results[receiver])
    return [results[receiver] for receiver in receivers]


def _serve(job, env, sender, log):
    os.setpgid(0, 0)  # So that an engine's workers end with it.
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = log.file
    log.file.reconfigure(line_buffering=True)
    for handler in logging.getLogger("vllm").handlers:
        if type(handler) is logging.StreamHandler:
            handler.setStream(log.file)
    try:
        outcome = pickle.dumps((True, job()))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    sender.send_bytes(outcome)
    time.sleep(600)  # Peers may still be reading from this rank; the parent ends it.
