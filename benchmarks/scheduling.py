"""Times each scheduling technique against its plain form, on gloo ranks: python benchmarks/scheduling.py

Four ranks run on loopback, and then on two hosts: network namespaces joined by a slowed link, which this script makes
and removes. That part needs root and iproute2, and `--loopback-only` leaves it out.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

RANKS = 4
RANK_SCRIPT = Path(__file__).with_name("scheduling_rank.py")
INTERFACE = "slow0"
DEADLINE_SECONDS = 900


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True, timeout=60)


@contextlib.contextmanager
def two_hosts(megabits: int) -> Iterator[list[str]]:
    """Their link touches no other network."""
    hosts = [f"hpu-tp-{os.getpid()}-{number}" for number in (1, 2)]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            ip(f"netns add {host}")
            cleanup.callback(ip, f"netns delete {host}")
        ip(f"link add {INTERFACE} netns {hosts[0]} type veth peer name {INTERFACE} netns {hosts[1]}")
        for number, host in enumerate(hosts, start=1):
            ip(f"-n {host} address add 10.77.0.{number}/30 dev {INTERFACE}")
            ip(f"-n {host} link set lo up")
            ip(f"-n {host} link set {INTERFACE} up")
            ip(f"netns exec {host} tc qdisc add dev {INTERFACE} root tbf rate {megabits}mbit burst 256kb latency 100ms")
        yield hosts


def run_ranks(title: str, hosts: list[str] | None, rounds: int, scale: int) -> None:
    print(f"\n{title} (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HPU_TP_")}
        env |= {"GLOO_SOCKET_IFNAME": INTERFACE if hosts else "lo", "OMP_NUM_THREADS": "1"}
        ranks = []
        for rank in range(RANKS):
            prefix = ["ip", "netns", "exec", hosts[rank // 2]] if hosts else []
            arguments = map(str, (RANK_SCRIPT, rank, RANKS, f"{folder}/store", rounds, scale, int(hosts is None)))
            ranks.append(cleanup.enter_context(subprocess.Popen([*prefix, sys.executable, *arguments], env=env)))
            cleanup.callback(ranks[-1].kill)
        deadline = time.monotonic() + DEADLINE_SECONDS
        while (statuses := [rank.poll() for rank in ranks]) != [0] * RANKS:
            if any(statuses) or time.monotonic() > deadline:
                sys.exit(f"the ranks failed or did not finish in time: their exit statuses are {statuses}")
            time.sleep(0.2)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=11, help="of each form, interleaved")
    parser.add_argument("--megabits", type=positive, default=1000, help="the slowed link's rate, each way")
    parser.add_argument("--shrink", type=positive, default=1, help="divides the large payloads, for a quick look")
    parser.add_argument("--loopback-only", action="store_true")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the namespaces are removed.
    print("Timed on CPU. Milliseconds on the slowest rank: median (first quartile to third).")
    run_ranks("Loopback", None, options.rounds, options.shrink)
    if not options.loopback_only:
        try:
            with two_hosts(options.megabits) as hosts:
                run_ranks(f"Two hosts, {options.megabits} Mbit/s", hosts, options.rounds, options.shrink)
        except (subprocess.CalledProcessError, FileNotFoundError) as error:
            reason = str(getattr(error, "stderr", error)).strip()
            sys.exit(f"cannot make the slowed link ({reason}): run as root with iproute2, or pass --loopback-only")


if __name__ == "__main__":
    main()
