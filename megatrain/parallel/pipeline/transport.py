"""Carries messages between the stages of one replica."""

import queue
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain import heartbeat, trees
from megatrain.topology import Group, Pending


class Message(NamedTuple):
    header: Any
    tensors: list[Tensor]


class Transport:
    """One step's messages. `senders` names the stage that each incoming message is from.

    Headers and tensors on the CPU go over gloo, and a thread for each sender takes them in as they
    come, so that a send never waits for the receiver's work. Tensors on a GPU go over NCCL.
    """

    def __init__(self, group: Group, device: torch.device, senders: Iterable[int]) -> None:
        self._group, self._device = group, device
        self._sending: dict[int, Pending] = {}
        self._arrived: dict[int, queue.SimpleQueue[Any]] = {}
        for peer, count in Counter(senders).items():
            self._arrived[peer] = queue.SimpleQueue()
            threading.Thread(target=self._listen, args=(peer, count), daemon=True).start()

    def exchange(
        self, sends: Sequence[tuple[int, Message]], senders: Sequence[int]
    ) -> list[Message]:
        batched: list[dist.P2POp] = []
        for peer, message in sends:
            self._send_from_host(peer, message)
            on_device = [t.detach().contiguous() for t in message.tensors if not t.is_cpu]
            batched += [self._operation(dist.isend, t, peer) for t in on_device if t.numel()]
        received = [self._receive_on_host(peer) for peer in senders]
        for peer, message in zip(senders, received, strict=True):
            on_device = [t for t in message.tensors if not t.is_cpu]
            batched += [self._operation(dist.irecv, t, peer) for t in on_device if t.numel()]
        if batched:
            # NCCL's sends block, so a send and a receive that cross must be one operation.
            Pending(dist.batch_isend_irecv(batched)).wait()
        return received

    def is_awaiting(self, peer: int) -> bool:
        return peer in self._arrived and self._arrived[peer].empty()

    def finish(self) -> None:
        for pending in self._sending.values():
            pending.wait()

    def _operation(self, function: Any, tensor: Tensor, peer: int) -> dist.P2POp:
        flat = tensor.as_strided((tensor.numel(),), (1,))  # One element may have any stride.
        as_bytes = flat.view(torch.uint8)  # NCCL lacks some dtypes.
        return dist.P2POp(function, as_bytes, self._group.ranks[peer], self._group.device_handle)

    def _send_from_host(self, peer: int, message: Message) -> None:
        header = [message.header, trees.describe(message.tensors)]
        packed = trees.pack(header, [tensor for tensor in message.tensors if tensor.is_cpu])
        self._sending.get(peer, Pending()).wait()
        self._sending[peer] = self._group.send_bytes(packed, peer)

    def _receive_on_host(self, peer: int) -> Message:
        with heartbeat.waiting:
            packed = self._arrived[peer].get()
        if isinstance(packed, Exception):
            raise packed
        (header, description), on_host = trees.unpack(packed)
        remaining = iter(on_host)

        def tensor(form: trees.Form) -> Tensor:
            if form.is_cpu:
                return next(remaining)
            return torch.empty(form.shape, dtype=form.dtype, device=self._device)

        return Message(header, trees.rebuild(description, tensor))

    def _listen(self, peer: int, count: int) -> None:
        try:
            for _ in range(count):
                self._arrived[peer].put(self._group.receive_bytes(peer))
        except Exception as error:
            self._arrived[peer].put(error)
