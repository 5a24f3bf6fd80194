#!/usr/bin/env python3
"""The machine's matmul limit: GFLOP/s of a large product, one process per core, all at once.

python limit.py [float32 | bfloat16]
"""

import json
import os
import statistics
import sys
import time

import torch
import torch.multiprocessing as mp


def measure(index, cores, start, rates, precision):
    os.sched_setaffinity(0, {cores[index]})
    torch.set_num_threads(1)
    left, right, out = torch.randn(3, 2048, 2048).to(getattr(torch, precision))
    start.wait()
    seconds = []
    for _ in range(20):
        begin = time.perf_counter()
        torch.mm(left, right, out=out)
        seconds.append(time.perf_counter() - begin)
    rates[index] = 2 * 2048**3 / statistics.median(seconds) / 1e9


if __name__ == "__main__":
    cores = sorted(os.sched_getaffinity(0))
    rates = torch.zeros(len(cores)).share_memory_()
    start, precision = mp.get_context("spawn").Barrier(len(cores)), [*sys.argv, "float32"][1]
    mp.spawn(measure, (cores, start, rates, precision), len(cores))
    print(json.dumps({"cores": len(cores), "gflops": round(rates.sum().item(), 1)}))
