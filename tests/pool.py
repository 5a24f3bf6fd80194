"""Runs a function on several ranks at once.

The ranks are forked from the test process, which has paid for importing torch already. Each run
gets new ones, so that a rank which fails or hangs spoils no later test.
"""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DEADLINE = 120


class RankDied(Exception):
    pass


class Pool:
    def __init__(self, gpus=0):
        """The ranks take `gpus` GPUs in turn, and share them if they are too few."""
        self.gpus = gpus
        # CUDA does not survive a fork, and nor does autograd once it has seen a GPU.
        self.context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")

    def run(self, ranks, function, *args, deadline=DEADLINE):
        """Each rank's result. The first exception is raised here."""
        results = self._collect(ranks, function, args, deadline, stop_at_error=True)
        for result in sorted(results.values(), key=_is_cause, reverse=True):
            if isinstance(result, BaseException):
                raise result
        return [results[rank] for rank in range(ranks)]

    def run_all(self, ranks, function, *args, deadline=DEADLINE):
        """Each rank's result or exception."""
        results = self._collect(ranks, function, args, deadline, stop_at_error=False)
        return [results[rank] for rank in range(ranks)]

    def _collect(self, ranks, function, args, deadline, stop_at_error):
        results, processes, pipes = {}, [], {}
        end = time.monotonic() + deadline
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank in range(ranks):
                    reader, writer = self.context.Pipe(duplex=False)
                    job = (rank, ranks, folder, self.gpus, writer, function, args)
                    processes.append(self.context.Process(target=_rank_main, args=job))
                    processes[-1].start()
                    writer.close()
                    pipes[reader] = rank
                while pipes:
                    ready = wait(list(pipes), max(0, end - time.monotonic()))
                    assert ready, f"ranks {sorted(pipes.values())} hung for {deadline} s"
                    for reader in ready:
                        rank = pipes.pop(reader)
                        results[rank] = _read(reader, rank)
                    if stop_at_error and any(map(_is_cause, results.values())):
                        break
            finally:
                for process in processes:
                    process.kill()
                    process.join()
        return results


def _is_cause(result):
    """A rank that fails drops its connections, and may not be the first to report."""
    return isinstance(result, BaseException) and "gloo/transport" not in str(result)


def _read(reader, rank):
    try:
        result, trace = pickle.loads(reader.recv_bytes())
    except EOFError:
        return RankDied(f"rank {rank} died")
    if trace:
        result.__cause__ = Exception(f"on rank {rank}:\n{trace}")
    return result


def _rank_main(rank, ranks, folder, gpus, writer, function, args):
    gc.freeze()  # A collection would copy every page that this process shares with its parent.
    local_rank = rank % gpus if gpus else rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        writer.send_bytes(pickle.dumps((function(*args), None)))
    except BaseException as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(repr(error))
        writer.send_bytes(pickle.dumps((error, traceback.format_exc())))
    else:
        time.sleep(DEADLINE)  # Others may still be reading what this rank sent.
    os._exit(0)
