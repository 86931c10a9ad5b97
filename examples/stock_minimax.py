"""Decodes a MiniMax-M2 checkpoint with the calls of the stock Gaudi runners.

hpu-tp analyze --emulate --nproc 2 examples/stock_minimax.py [--layers N] [--no-graphs]
"""

import argparse
import tempfile
from pathlib import Path

import habana_frameworks.torch  # noqa: F401
import torch.distributed as dist

from hpu_tp.checks.reference import write_random_checkpoint
from hpu_tp.collectives.stock import Stock
from hpu_tp.models.minimax_m2 import ModelOptions
from hpu_tp.models.runner import Runner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", type=Path, help="a checkpoint folder; by default a narrow, random model")
parser.add_argument("--layers", type=int, default=4, help="of the random model")
parser.add_argument("--no-graphs", action="store_true")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    if options.model is None:
        write_random_checkpoint(Path(folder), num_hidden_layers=options.layers)
    dist.init_process_group("hccl")
    runner = Runner.load(options.model or folder, Stock(), ModelOptions(qk_norm="split"), graphs=not options.no_graphs)
runner.generate([[3, 57, 20], [8, 64]], steps=6)
dist.destroy_process_group()
