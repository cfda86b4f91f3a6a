"""Runs the experiments on one shared set of servers. Choose among them with --only."""

import sys

from benchmarks import bad_drafters, compression, headline, shared_drafter, threshold, throughput
from benchmarks.runner import main

EXPERIMENTS = [
    module.EXPERIMENT
    for module in (headline, throughput, threshold, shared_drafter, compression, bad_drafters)
]

if __name__ == "__main__":
    sys.exit(main(EXPERIMENTS))
