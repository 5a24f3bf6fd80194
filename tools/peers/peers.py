#!/usr/bin/env python3
"""Train one BERT span-extraction workload under a peer engine; print one JSON line.

    python peers.py ENGINE [--ranks 2] [--layers 8 --hidden 512 --seq 128 ...]

Every engine gets the same Hugging Face model, batches, AdamW, clipping at 1.0 and cores.
Needs torch, transformers and, for the ds-* engines, deepspeed and ninja.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

VOCAB = 30522
LR = 5e-5


def span_loss(logits, spans):
    start, end = logits.float().unbind(-1)
    entropy = nn.functional.cross_entropy
    return (entropy(start, spans[:, 0]) + entropy(end, spans[:, 1])) / 2


def bert_layers(args):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=VOCAB,
        hidden_size=args.hidden,
        num_hidden_layers=args.layers,
        num_attention_heads=args.hidden // 64,
        intermediate_size=4 * args.hidden,
        hidden_dropout_prob=args.dropout,
        attention_probs_dropout_prob=args.dropout,
    )
    torch.manual_seed(0)
    bert = BertModel(config, add_pooling_layer=False).train()
    layers = [bert.embeddings, *bert.encoder.layer, nn.Linear(args.hidden, 2)]
    if args.autocast:  # Layer by layer, so that it covers no engine's backward pass.
        for layer in layers:
            layer.forward = torch.autocast("cpu", torch.bfloat16)(layer.forward)
    if args.compile:
        for block in bert.encoder.layer:
            block.compile()
    return layers


def micro_batches(args, replicas=1):
    generator = torch.Generator().manual_seed(dist.get_rank() if replicas > 1 else 0)
    return [
        (
            torch.randint(VOCAB, (args.micro, args.seq), generator=generator),
            torch.randint(args.seq, (args.micro, 2), generator=generator),
        )
        for _ in range(args.batch // args.micro // replicas)
    ]


def accumulating_step(model, batches, no_sync=nullcontext, **adam):
    optimizer = torch.optim.AdamW(model.parameters(), LR, **{"fused": True, **adam})

    def step():
        for index, (tokens, spans) in enumerate(batches, 1):
            with nullcontext() if index == len(batches) else no_sync():
                (span_loss(model(tokens), spans) / len(batches)).backward()
        if adam.get("fused", True):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain(args):
    return accumulating_step(nn.Sequential(*bert_layers(args)), micro_batches(args))


def ddp(args):
    model = nn.Sequential(*bert_layers(args))
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return accumulating_step(model, micro_batches(args, args.ranks), model.no_sync)


def fsdp2(args):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (args.ranks,))
    model = nn.Sequential(*bert_layers(args))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return accumulating_step(model, micro_batches(args, args.ranks))


def torch_tp(args):
    """No clipping here: it cannot mix DTensors with tensors. That favours this peer."""
    from torch.distributed.tensor import parallel as tp

    mesh = dist.init_device_mesh("cpu", (args.ranks,))
    layers = bert_layers(args)
    columns = [f"attention.self.{name}" for name in ("query", "key", "value")]
    for block in layers[1:-1]:
        plan = {name: tp.ColwiseParallel() for name in [*columns, "intermediate.dense"]}
        plan |= {name: tp.RowwiseParallel() for name in ("attention.output.dense", "output.dense")}
        tp.parallelize_module(block, mesh, plan)
    return accumulating_step(nn.Sequential(*layers), micro_batches(args), fused=False)


def torch_pipeline(args):
    from torch.distributed import pipelining as pp

    schedule_type = {
        "torch-1f1b": pp.Schedule1F1B,
        "torch-interleaved": pp.ScheduleInterleaved1F1B,
        "torch-zbv": pp.ScheduleZBVZeroBubble,
    }[args.engine]
    rank, ranks = dist.get_rank(), args.ranks
    owned = {
        "torch-1f1b": [rank],
        "torch-interleaved": [rank, rank + ranks],
        "torch-zbv": [rank, 2 * ranks - 1 - rank],
    }[args.engine]
    count = ranks * len(owned)
    layers = bert_layers(args)
    cuts = [0, *(1 + args.layers * i // count for i in range(1, count)), len(layers)]
    parts = nn.ModuleList(nn.Sequential(*layers[cuts[i] : cuts[i + 1]]) for i in owned)
    stages = [
        pp.PipelineStage(p, i, count, torch.device("cpu"))
        for p, i in zip(parts, owned, strict=True)
    ]
    batches = micro_batches(args)
    schedule = schedule_type(stages if len(stages) > 1 else stages[0], len(batches), span_loss)
    tokens, spans = (torch.cat(column) for column in zip(*batches, strict=True))
    optimizer = torch.optim.AdamW(parts.parameters(), LR, fused=True)

    def step():
        schedule.step(
            *([tokens] if 0 in owned else []), target=spans if count - 1 in owned else None
        )
        square = nn.utils.get_total_norm([p.grad for p in parts.parameters()], foreach=True) ** 2
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(parts.parameters(), 1.0, square.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def deepspeed_engine(args, model, replicas, zero):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": args.micro,
        "gradient_accumulation_steps": args.batch // args.micro // replicas,
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 10**7},
    }
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def deepspeed_zero(args):
    model = nn.Sequential(*bert_layers(args))
    engine = deepspeed_engine(args, model, args.ranks, int(args.engine[-1]))
    batches = micro_batches(args, args.ranks)

    def step():
        for tokens, spans in batches:
            engine.backward(span_loss(engine(tokens), spans))
            engine.step()

    return step


def deepspeed_pipeline(args):
    import deepspeed

    deepspeed.init_distributed("gloo")
    model = deepspeed.PipelineModule(
        bert_layers(args), num_stages=args.ranks, loss_fn=span_loss, partition_method="uniform"
    )
    engine = deepspeed_engine(args, model, 1, 0)
    batches = micro_batches(args)
    return lambda: engine.train_batch(iter(batches))


ENGINES = {
    "plain": plain,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "torch-tp": torch_tp,
    **{f"torch-{name}": torch_pipeline for name in ("1f1b", "interleaved", "zbv")},
    **{f"ds-zero{stage}": deepspeed_zero for stage in (1, 2, 3)},
    "ds-pipe": deepspeed_pipeline,
}


def run_rank(rank, args):
    cores = sorted(os.sched_getaffinity(0))
    if args.ranks > 1:
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(max(1, len(cores) // args.ranks))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", args.store, rank=rank, world_size=args.ranks)
    step = ENGINES[args.engine](args)
    seconds = []
    for _ in range(args.warmup + args.steps):
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        median = statistics.median(seconds[args.warmup :])
        tokens = args.batch * args.seq
        flops = tokens * args.layers * (72 * args.hidden**2 + 12 * args.seq * args.hidden)
        result = {
            "engine": args.engine + ("+compile" if args.compile else ""),
            "step_s": round(median, 4),
            "tokens_per_s": round(tokens / median),
            "model_gflops": round(flops / median / 1e9, 1),
            "peak_rss_mib": round(peak.item()),
        }
        print(json.dumps(result), flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=ENGINES)
    sizes = {
        "ranks": 2,
        "layers": 8,
        "hidden": 512,
        "seq": 128,
        "micro": 2,
        "batch": 16,
        "warmup": 2,
        "steps": 4,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    args = parser.parse_args()
    if args.engine == "plain":
        args.ranks = 1
    os.environ.update(
        WORLD_SIZE=str(args.ranks),
        LOCAL_SIZE=str(args.ranks),
        GLOO_SOCKET_IFNAME="lo",
        DS_ACCELERATOR="cpu",
    )
    with tempfile.TemporaryDirectory() as folder:
        args.store = f"file://{folder}/store"
        mp.spawn(run_rank, (args,), args.ranks)


if __name__ == "__main__":
    main()
