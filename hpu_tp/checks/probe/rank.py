"""One rank of the probe: `python -m hpu_tp.checks.probe.rank FOLDER` runs the job in that folder."""

import sys
from pathlib import Path

import msgspec

from hpu_tp import bridge
from hpu_tp.checks.probe.job import Raised, Started, read_job, write_record


def run_job(folder: Path) -> None:
    """Call it with the world group ready."""
    import torch
    import torch.distributed as dist

    from hpu_tp.checks.probe import costs, hazards, isolation, launches, rules, tools
    from hpu_tp.tracing.recorder import current_stack

    rank, stack = dist.get_rank(), current_stack()
    # Without lazy collectives no break can be saved, and there is only the rule that says so.
    parts = (launches, hazards, isolation, rules, costs)
    checks = [check for part in (parts if stack.group == "lazy" else [rules]) for check in part.checks(stack)]
    headings = [check.heading for check in checks]
    with torch.inference_mode():
        tools.warm_up()
        device = torch.get_device_module("hpu").get_device_name()
        write_record(folder, rank, Started(device, str(torch.__version__), stack, headings))
        for heading in read_job(folder).remaining(headings):
            # No rank runs ahead, so a hang or a crash belongs to the first case that some rank has not reported.
            tools.meet_on_host()
            try:
                seen = dict(checks)[heading]()
                bridge.synchronize()
            except Exception as error:
                write_record(folder, rank, Raised(type(error).__name__))
                raise
            write_record(folder, rank, msgspec.structs.replace(seen, key=heading.key))
        tools.meet_on_host()


def main(folder: Path) -> None:
    bridge.enable_lazy_collectives()  # Before torch, which may load the bridge.
    bridge.load()
    import torch.distributed as dist

    dist.init_process_group("hccl")
    run_job(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
