"""A set of ranks and the collectives among them."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain import heartbeat, timeline, trees
from megatrain.errors import UserError

# torch 2.13 deprecates the older names, which are all that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

MAX_MESSAGE_BYTES = 2**36


class Pending:
    """Communication under way, and what remains to do once it has arrived."""

    def __init__(self, works: Sequence[Any] = (), then: Callable[[], object] | None = None) -> None:
        self._works, self._then = works, then

    def wait(self) -> None:
        works, then = self._works, self._then
        self._works, self._then = (), None
        if works:
            with heartbeat.waiting, timeline.span("network"):
                for work in works:
                    work.wait()
        if then:
            then()


class Group:
    """Ranks along one axis of the mesh. A group of one needs no process group.

    Tensors on the CPU travel over gloo, so that a GPU need not stop for bookkeeping. `bytes_sent`
    counts what reductions and exchanges have handed to the network, a collective as a ring does.
    """

    def __init__(
        self,
        ranks: Sequence[int] = (0,),
        rank: int = 0,
        device_handle: Any = None,
        host_handle: Any = None,
    ) -> None:
        self.ranks = tuple(ranks)
        self.rank = rank
        self.size = len(self.ranks)
        self.device_handle, self.host_handle = device_handle, host_handle
        self._alone = self.size == 1
        self.bytes_sent = 0

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Make the collectives do nothing, for a run in which only shapes matter."""
        before, self._alone = self._alone, True
        try:
            yield
        finally:
            self._alone = before

    def close(self) -> None:
        # gloo ignores `abort`, and unfinished work keeps its sockets open. A time-out closes them.
        for peer in set(range(self.size)) - {self.rank} if self.host_handle else ():
            with suppress(RuntimeError):
                never_sent = self.host_handle.recv([torch.empty(1, device="cpu")], peer, 2**20)
                never_sent.wait(timedelta(milliseconds=1))
        if self.device_handle is not self.host_handle:
            # NCCL's abort may wait for other groups' kernels, and for the other ranks' aborts.
            threading.Thread(target=self.device_handle.abort, daemon=True).start()
        if self.host_handle is not None:
            self.host_handle.abort()
            dist.destroy_process_group(self.host_handle)
        self.device_handle = self.host_handle = None

    @property
    def is_silent(self) -> bool:
        return self._alone

    def handle(self, tensor: Tensor) -> Any:
        return self.host_handle if tensor.is_cpu else self.device_handle

    def _idle(self, tensor: Tensor) -> bool:
        return self._alone or not tensor.numel() or getattr(tensor, "is_absent", False)

    def start_all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Pending:
        if self._idle(tensor):
            return Pending()
        self.bytes_sent += 2 * tensor.nbytes * (self.size - 1) // self.size
        return Pending([dist.all_reduce(tensor, op, self.handle(tensor), async_op=True)])

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce a contiguous tensor in place, and return it."""
        self.start_all_reduce(tensor, op).wait()
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if not self._idle(tensor):
            Pending([dist.broadcast(tensor, self.ranks[source], self.handle(tensor), True)]).wait()
        return tensor

    def start_all_gather(self, whole: Tensor) -> Pending:
        """Fill contiguous `whole`, of `size` equal parts, in which each rank has set its own."""
        if self._idle(whole):
            return Pending()
        parts = whole.view(self.size, -1)
        handle = self.handle(whole)
        if not whole.is_cpu:
            work = _all_gather(whole.view(-1), parts[self.rank], handle, True)
            return Pending([work])
        # gloo's all-gather goes through a second buffer of the whole size.
        others = [index for index in range(self.size) if index != self.rank]
        return self.start_exchange(
            dict.fromkeys(others, parts[self.rank]), {index: parts[index] for index in others}
        )

    def start_reduce_scatter(self, whole: Tensor) -> Pending:
        """Sum contiguous `whole`, of `size` equal parts; only this rank's part gets the result."""
        if self._idle(whole):
            return Pending()
        parts = whole.view(self.size, -1)
        handle = self.handle(whole)
        if not whole.is_cpu:
            own = parts[self.rank]
            self.bytes_sent += whole.nbytes - own.nbytes
            work = _reduce_scatter(own, whole.view(-1), group=handle, async_op=True)
            return Pending([work])
        # gloo's reduce-scatter is an all-reduce; sending each part to its owner moves half of that.
        others = [index for index in range(self.size) if index != self.rank]
        arrived = {index: torch.empty_like(parts[0]) for index in others}
        exchange = self.start_exchange({index: parts[index] for index in others}, arrived)
        return Pending([exchange], lambda: [parts[self.rank].add_(p) for p in arrived.values()])

    def start_exchange(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Pending:
        """Send and fill contiguous tensors, by peer. Ranks that are not named need not call it."""
        incoming = [(peer, tensor) for peer, tensor in receives.items() if tensor.numel()]
        outgoing = [(peer, tensor) for peer, tensor in sends.items() if tensor.numel()]
        self.bytes_sent += sum(tensor.nbytes for _, tensor in outgoing)
        if all(tensor.is_cpu for _, tensor in (*incoming, *outgoing)):
            works = [self.host_handle.recv([tensor], peer, 0) for peer, tensor in incoming]
            return Pending(works + [self.host_handle.send([t], peer, 0) for peer, t in outgoing])
        batch = [
            dist.P2POp(operation, tensor, self.ranks[peer], self.device_handle)
            for operation, pairs in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in pairs
        ]
        return Pending(dist.batch_isend_irecv(batch))

    def send_bytes(self, data: Tensor, peer: int) -> Pending:
        if len(data) > MAX_MESSAGE_BYTES:
            raise UserError(
                f"A message to rank {self.ranks[peer]} has {len(data):,} bytes, more than the "
                f"limit of {MAX_MESSAGE_BYTES:,}. Lower topology.micro_batch_size."
            )
        frames = (torch.tensor([len(data)], device="cpu"), data)
        return Pending([self.host_handle.send([frame], peer, 0) for frame in frames])

    def receive_bytes(self, peer: int) -> Tensor:
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        self.host_handle.recv([size], peer, 0).wait()
        if not 0 <= int(size) <= MAX_MESSAGE_BYTES:
            raise RuntimeError(f"Rank {self.ranks[peer]} is out of step: it announces {int(size)}.")
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self.host_handle.recv([data], peer, 0).wait()
        return data

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        if self._alone:
            return [data]
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(data)
        self.all_reduce(lengths)
        rows = torch.zeros(self.size, int(lengths.max()) + 1, dtype=torch.uint8)
        rows.numpy()[self.rank, : len(data)] = memoryview(data)
        own = rows[self.rank].clone()
        Pending([dist.all_gather(list(rows), own, self.host_handle, async_op=True)]).wait()
        return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. JSON, because no pickle passes between ranks."""
        return [json.loads(data) for data in self.all_gather_bytes(json.dumps(value).encode())]

    def all_gather_trees(self, tree: Any) -> list[Any]:
        """Every rank's tensors, scalars and containers, with the tensors on the CPU."""
        try:
            packed = trees.pack(trees.describe(tree), list(trees.tensors(tree)))
        except trees.Indescribable as error:
            raise UserError(
                f"A {error} cannot pass between ranks. Use tensors, numbers, strings and None, in "
                "tuples, lists, dicts and dataclasses."
            ) from None
        gathered = []
        for data in self.all_gather_bytes(packed.numpy().tobytes()):
            description, values = trees.unpack(torch.frombuffer(bytearray(data), dtype=torch.uint8))
            gathered.append(trees.filled(description, [value.clone() for value in values]))
        return gathered
