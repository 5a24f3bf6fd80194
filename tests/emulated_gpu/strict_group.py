"""A process group for the emulated GPU, which fails where NCCL would fail, hang or corrupt data.

As on a communicator's stream, a group's operations run one after the other, here on a thread and
over gloo. A send ends only when it is received. It is stricter than NCCL in one way: `wait` stops
the host too, as it does under the profiler or CUDA_LAUNCH_BLOCKING.
"""

import itertools
import time
from concurrent import futures

import torch
import torch.distributed as dist

from tests.emulated_gpu import device, log
from tests.emulated_gpu.referee import NcclRuleBroken

BACKEND = "strict"
# A rank that waits on the host is hidden from the referee, so such a deadlock needs a time limit.
PATIENCE_SECONDS = 60
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_DTYPES |= {torch.bfloat16, torch.float16, torch.float32, torch.float64}
_REDUCTIONS = {"SUM", "AVG", "PRODUCT", "MIN", "MAX"}

_tickets = itertools.count()
_unfinished = []


def register(referee):
    def create(options, _):
        return StrictGroup(options, referee)

    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=[device.NAME])
    dist.batch_isend_irecv = _batch_isend_irecv


def _batch_isend_irecv(operations):
    """torch's own makes one operation of a batch only for a backend that is written in C++."""
    group = operations[0].group
    if not isinstance(group, StrictGroup):
        return dist.distributed_c10d.batch_isend_irecv(operations)
    group._start_coalescing(None)
    dist.distributed_c10d.batch_isend_irecv(operations)
    return [group._end_coalescing(None)]


def require_all_awaited():
    if _unfinished:
        raise NcclRuleBroken(f"Nothing waited for {_unfinished[0].description}.")


class Work(dist.Work):
    def __init__(self, group, name, shapes, reads, writes):
        super().__init__()
        self.group, self.name, self.shapes, self.ticket = group, name, shapes, next(_tickets)
        self.buffers = [(t, False) for t in reads] + [(t, True) for t in writes]
        self.description = f"{name} of {list(map(list, shapes))} on {group}"
        self.place = self.future = None

    def wait(self, timeout=None):
        log.add("wait", self.name, self.shapes, self.group, self.ticket)
        if not self.future.done():
            self._block(self.group.referee)
        self.future.result()
        # The stream has then passed all that was started before on this group.
        self.group._finish([work for work in _unfinished if work.place <= self.place])
        self.buffers = []
        return True

    def _block(self, referee):
        referee.wait(self.group.label, self.place)
        limit = time.monotonic() + PATIENCE_SECONDS
        while not futures.wait([self.future], 0.25).done:
            if referee.is_deadlocked() or time.monotonic() > limit:
                raise NcclRuleBroken(f"NCCL would hang here.\n{referee.state()}")

    def races_with(self, other):
        return other.group is not self.group and any(
            (writes or other_writes) and _overlap(tensor, other_tensor)
            for tensor, writes in self.buffers
            for other_tensor, other_writes in other.buffers
        )


class StrictGroup(dist.ProcessGroup):
    def __init__(self, options, referee):
        super().__init__(options.group_rank, options.group_size)
        self.referee, self.label = referee, options.group_id
        self._ranks = list(options.global_ranks_in_group)
        self._peers = [peer for peer in range(self.size()) if peer != self.rank()]
        self._gloo = dist.ProcessGroupGloo(options.store, self.rank(), self.size(), options.timeout)
        self._stream = futures.ThreadPoolExecutor(1)
        self._places = itertools.count()
        self._batch = None

    def __str__(self):
        return f"group {self.label} (ranks {self._ranks})"

    def getBackendName(self):
        return BACKEND

    def getGroupName(self):
        return self.label

    def abort(self):
        self._finish(list(_unfinished))
        self._stream.shutdown(wait=False, cancel_futures=True)

    def _finish(self, works):
        for work in works:
            if work.group is self:
                device.release(work.ticket)
                _unfinished.remove(work)

    def allreduce(self, tensors, options):
        (tensor,), reduction = tensors, _reduction(options)
        name, run = "all_reduce", lambda whole: self._reduce(whole, reduction)
        return self._collective(name, reduction, options, tensor, [], [tensor], run)

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        buffers = ([tensor], []) if root == self.rank() else ([], [tensor])

        def run(whole):
            self._gloo.broadcast(whole.view(torch.uint8), root).wait()

        return self._collective("broadcast", root, options, tensor, *buffers, run)

    def all_gather_single(self, whole, part, options):
        self._require_own_part(whole, part)

        def run(part, whole):
            rows = whole.view(torch.uint8).view(self.size(), -1)
            self._gloo.allgather([list(rows)], [part.view(torch.uint8).clone()]).wait()

        return self._collective("all_gather", "", options, whole, [part], [whole], run)

    def reduce_scatter_single(self, part, whole, options):
        self._require_own_part(whole, part)
        reduction = _reduction(options)

        def run(whole, part):
            part.copy_(self._reduce(whole.clone(), reduction).view(self.size(), -1)[self.rank()])

        return self._collective("reduce_scatter", reduction, options, whole, [whole], [part], run)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def send(self, tensors, peer, tag):
        return self._transfer("send", tensors[0], peer, tag)

    def recv(self, tensors, peer, tag):
        return self._transfer("receive", tensors[0], peer, tag)

    def _start_coalescing(self, _):
        self._batch = []

    def _end_coalescing(self, _):
        batch, self._batch = self._batch, None
        return self._start_batch(batch)

    def _transfer(self, kind, tensor, peer, tag):
        if tag:
            raise NcclRuleBroken(f"NCCL ignores tags, but this {kind} has the tag {tag}.")
        if self._batch is None:
            return self._start_batch([(kind, tensor, peer)])
        self._batch.append((kind, tensor, peer))
        return None

    def _start_batch(self, batch):
        sends = [(tensor, peer) for kind, tensor, peer in batch if kind == "send"]
        receives = [(tensor, peer) for kind, tensor, peer in batch if kind == "receive"]
        name = "+".join(sorted({kind for kind, _, _ in batch}, reverse=True))
        shapes = tuple(tuple(tensor.shape) for _, tensor, _ in batch)
        work = Work(self, name, shapes, [t for t, _ in sends], [t for t, _ in receives])
        calls = [(self._gloo.send, peer) for _, peer in sends]
        calls += [(self._gloo.recv, peer) for _, peer in receives]

        def run(*views):
            pairs = zip(calls, views, strict=True)
            for each in [call([view], peer, 0) for (call, peer), view in pairs]:
                each.wait()

        parts = [
            (peer, f"{self.label} from {self.rank() if kind == 'send' else peer}", tensor.nbytes)
            for kind, tensor, peer in batch
        ]
        return self._start(work, parts, run)

    def _collective(self, name, detail, options, whole, reads, writes, run):
        work = Work(self, name, (tuple(whole.shape),), reads, writes)
        # One channel for all groups: two ranks must agree on the order across their groups too.
        form = f"{self.label} {name} {detail} {whole.dtype} {whole.numel()}"
        self._start(work, [(peer, "collectives", form) for peer in self._peers], run)
        if options.asyncOp:
            return work
        work.wait()
        return None

    def _start(self, work, parts, run):
        for tensor, _ in work.buffers:
            _require_sendable(tensor, work)
        for other in filter(work.races_with, _unfinished):
            raise NcclRuleBroken(
                f"{work.description} uses a buffer of {other.description} before its wait."
            )
        work.place = next(self._places)
        if work.place == 0 and {peer for peer, _, _ in parts} != set(self._peers):
            raise NcclRuleBroken(f"A group's first use needs all its ranks: {work.description}.")
        self.referee.start(self.label, work.description, [(self._ranks[p], *x) for p, *x in parts])
        log.add("start", work.name, work.shapes, self, work.ticket)
        for tensor, is_written in work.buffers:
            device.hold(work.ticket, tensor, is_written, work.description)
        # The views are made on the thread, where no mode of the caller's sees them.
        work.future = self._stream.submit(
            lambda: run(*(device.host_view(tensor) for tensor, _ in work.buffers)) is None
        )
        _unfinished.append(work)
        return work

    def _reduce(self, values, reduction):
        op = getattr(dist.ReduceOp, "SUM" if reduction == "AVG" else reduction)
        self._gloo.allreduce(values, op).wait()
        return values.div_(self.size()) if reduction == "AVG" else values

    def _require_own_part(self, whole, part):
        if whole.dtype != part.dtype or whole.numel() != self.size() * part.numel():
            raise NcclRuleBroken(f"{part.shape} is not one rank's part of {whole.shape}.")
        in_place = part.data_ptr() == whole.data_ptr() + self.rank() * part.nbytes
        if _overlap(whole, part) and not in_place:
            raise NcclRuleBroken("In place, NCCL needs each rank's part to lie at its own index.")


def _reduction(options):
    name = options.reduceOp.op.name
    if name not in _REDUCTIONS:
        raise NcclRuleBroken(f"NCCL has no reduction {name}.")
    return name


def _require_sendable(tensor, work):
    if tensor.is_cpu:
        raise NcclRuleBroken(f"A host tensor is given to {work.description}.")
    if not tensor.is_contiguous():
        raise NcclRuleBroken(f"A tensor that is not contiguous is given to {work.description}.")
    if tensor.dtype not in _DTYPES:
        raise NcclRuleBroken(f"NCCL lacks {tensor.dtype}, which is given to {work.description}.")
    end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    if tensor.numel() and end > tensor.untyped_storage().nbytes():
        raise NcclRuleBroken(f"Memory that has been freed is given to {work.description}.")


def _overlap(one, other):
    start, other_start = one.data_ptr(), other.data_ptr()
    return start < other_start + other.nbytes and other_start < start + one.nbytes
