"""Print the tables of docs/speed.md. Run nothing else meanwhile."""

import argparse
import logging
import os
import warnings

import torch

from benchmarks.speed import compiling, constraints, learn, pieces, profile, scaling, stock_losses
from benchmarks.speed.timing import Options

TABLES = {
    "learn": learn.main,
    "profile": profile.main,
    "stock-losses": stock_losses.main,
    "pieces": pieces.main,
    "constraints": constraints.main,
    "scaling": scaling.main,
    "compiling": compiling.main,
    "background": compiling.background,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rows", nargs="+", help="only the rows with these names")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu", help="for the tables learn, pieces and compiling")
    parser.add_argument(
        "--no-peers", action="store_true", help="leave SBX and TorchRL out of the table learn"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    if hasattr(os, "sched_setaffinity"):  # JAX would still use other cores
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", DeprecationWarning)
    for table in arguments.tables:
        print(f"\n{table}", flush=True)
        TABLES[table](Options(arguments.rows, arguments.rounds, arguments.device, not arguments.no_peers))
