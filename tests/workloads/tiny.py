"""Tiny configs, files and models for the workloads' tests."""

import json
import string

import torch.distributed as dist

from megatrain import workloads
from megatrain.config import Config

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "dropout": 0.0}
WORDS = "who where is the a cat dog ran sat in on park home red blue".split()  # noqa: SIM905
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", ".", *WORDS]
VOCABULARY += [prefix + c for prefix in ("", "##") for c in string.ascii_lowercase[1:]]


def config_of(workload, *overrides, **data):
    values = {
        "workload": workload,
        "architecture": SHAPE,
        "data": {key: str(v) if hasattr(v, "parts") else v for key, v in data.items()},
        "topology": {"global_batch_size": 8, "micro_batch_size": 2},
        "learning_rate_scheduler": {"learning_rate": 0.01, "learning_rate_decay_style": "constant"},
        "trainer": {"train_iterations": 3},
    }
    return Config.from_dict(values, overrides=overrides)


def layout(tensor, pipe, data):
    sizes = {"model": tensor, "pipe": pipe, "data": data}
    return [f"topology.{axis}_parallel_size={size}" for axis, size in sizes.items()]


def _run(values):
    workloads.run(Config.from_dict(values).for_world(dist.get_world_size()))


def train(pool, config, log_dir):
    """Run the workload, and give what it logged for each step."""
    values = config.to_dict(given_only=True) | {"logger": {"log_dir": str(log_dir)}}
    pool.run(config.topology.world_size, _run, values)
    return [json.loads(line) for line in (log_dir / "metrics.jsonl").read_text().splitlines()]


def word_pieces(folder):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def byte_pairs(folder):
    """A tokenizer of GPT-2's kind, with 300 tokens at most."""
    from tokenizers import ByteLevelBPETokenizer

    model = ByteLevelBPETokenizer()
    special = ["<|endoftext|>"]
    model.train_from_iterator([" ".join(WORDS)] * 2, 300, 1, False, special)
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    return folder


def squad_file(path, *questions):
    """Each question is (text, context, answer), with a fourth item to misplace the answer."""
    paragraphs = []
    for number, (text, context, answer, *shift) in enumerate(questions):
        entry = {"id": f"q{number}", "question": text, "answers": [], "is_impossible": True}
        if answer is not None:
            start = context.index(answer) + sum(shift)
            entry["answers"] = [{"text": answer, "answer_start": start}]
            del entry["is_impossible"]
        paragraphs.append({"context": context, "qas": [entry]})
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return path
