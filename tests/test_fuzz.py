"""Damaged input gets one of our own errors from every parser, within a cap on time and memory.

MEGATRAIN_TEST_DRAWS asks for more inputs: ten for each draw.
"""

import functools
import json
import os
import random
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save

from megatrain import Config, UserError
from megatrain.checkpoint import export_checkpoint, open_safetensors
from megatrain.checkpoint.manifest import checksum
from megatrain.config.documents import read_document
from megatrain.formats import read_config
from megatrain.launch import wire
from megatrain.launch.hosts import read_hostsfile
from megatrain.launch.plan import make_plan
from megatrain.workloads.speech.recordings import read_manifest
from megatrain.workloads.squad.questions import read_questions
from megatrain.workloads.text import token_files
from megatrain.workloads.text.corpus import Corpus
from tests.conftest import SHARED

INPUTS = 10 * int(os.environ.get("MEGATRAIN_TEST_DRAWS", 4))
CPU_SECONDS, MEMORY = 3, 2**30
CONFIGS = Path(__file__).parents[1] / "configs"
CHECKPOINT = Path(__file__).parent / "checkpoint/format-1/global_step3"
MARKS = [*b"[]{}:,-&*!|>#\"'\\\t\r\n @=./%0\0\xff\xc3"]
ODD_VALUES = [
    *(None, True, -1, 0, 1, 0.5, 2**31, 10**30, 1e308, float("nan"), float("inf")),
    *("", "x", "auto", "../x", "/etc/x", "\0", "\ud800", "${env:}", "${a.b}", "9" * 5000, "*"),
    *([], [[]], [None], [0], [-1, "x"], {}, {"x": {}}, {"": None}),
]
SQUAD = {"id": "1", "question": "Who?", "answers": [{"text": "Zoé", "answer_start": 0}]}
DEEPSPEED = {
    "train_batch_size": 64,
    "gradient_clipping": 1,
    "optimizer": {"type": "Adam", "params": {"lr": 0.1, "betas": [0.9, 0.99], "eps": 1e-8}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 9, "cos_min_ratio": 0}},
    "fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale": 0},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


def damaged_bytes(draw, data):
    for _ in range(draw.choice([1, 1, 2, 5])):
        at = draw.randrange(len(data) + 1)
        end, mark = at + draw.choice([0, 1, 1, 4, 30]), bytes([draw.choice(MARKS)])
        middle = [b"", mark, mark * 9000, draw.randbytes(4), data[at:end] * 50, b"9" * 5000]
        data = data[:at] + draw.choice(middle) + data[end:] * (draw.random() < 0.95)
    return data


def damaged_tree(draw, tree):
    """A copy with one value replaced or removed."""
    if not tree or not isinstance(tree, dict | list) or draw.random() < 0.1:
        return draw.choice(ODD_VALUES)
    copy = tree.copy()
    key = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    copy[key] = damaged_tree(draw, tree[key])
    if draw.random() < 0.05:
        del copy[key]
    return copy


def written(path, draw, sample):
    if not isinstance(sample, bytes):
        by_bytes = draw.random() < 0.2
        text = json.dumps(sample if by_bytes else damaged_tree(draw, sample), indent=1)
        sample = text.replace("NaN", ".nan").replace("Infinity", ".inf").encode()
        if not by_bytes:
            return path.write_bytes(sample) and path
    path.write_bytes(damaged_bytes(draw, sample))
    return path


def yaml_text(draw, path):
    sample = b"a: &x {b: [1, 2.5, ~], 'c': !!str d}\ne:\n  <<: *x\n  f: |\n    g\n  ? h\n  : - i\n"
    read_document(written(path, draw, sample))


def native_config(draw, path):
    resolved = Config.from_file(draw.choice(sorted(CONFIGS.glob("[bdg]*l*.yml")))).to_dict()
    section = draw.choice(list(resolved))
    make_plan(Config.from_dict(resolved | {section: damaged_tree(draw, resolved[section])}))


def override(draw, path):
    samples = [b"optimizer.groups=[{params: a*}]", b"topology.layers_per_stage=[1, 3]"]
    samples += [b"architecture.feature_encoder_spec='[(8, 4, 2)] + [(8, 2, 2)] * 4'"]
    text = os.fsdecode(damaged_bytes(draw, draw.choice(samples)))
    read_config(CONFIGS / "data2vec-small.yml", overrides=[text])


def deepspeed_config(draw, path):
    read_config(CONFIGS / "mlp.yml", deepspeed=written(path, draw, DEEPSPEED))


read_once = functools.cache(read_document)


def others_config(draw, path):
    name = draw.choice(["bert-squad.yml", "byol-imagenet.yaml", "data2vec-audio.yaml"])
    read_config(written(path, draw, read_once(SHARED / "configs" / name)))


def hostsfile(draw, path):
    sample = b"me@node[01-04,07] slots=2,3 port=22 # a\n[2001:db8::1]:8\nb max_slots=4\nb\n"
    read_hostsfile(written(path, draw, sample), 8)


def audio_manifest(draw, path):
    read_manifest(written(path, draw, b'data\na/b.flac\t16000\n"c.zip:1:2"\t\t 9\n'), "it")


def squad_file(draw, path):
    sample = {"data": [{"paragraphs": [{"context": "Zoé did.", "qas": [SQUAD]}]}]}
    read_questions(written(path, draw, sample))


def json_corpus(draw, path):
    lines = b'{"text": "a b", "n": 1}\n{"text": null}\n"c"\n'
    sample = draw.choice([lines, [{"text": "a"}, {"text": "b", "more": [1, {}]}]])
    list(Corpus.at(written(path.with_suffix(".json"), draw, sample), "text").lines())


def token_index(draw, path):
    token_files.write(path, [([1, 2, 3], True), ([4], False), ([5, 6], True)], 10)
    index = token_files.beside(path, ".idx")
    data = bytearray(index.read_bytes())
    data[draw.randrange(len(data))] = draw.randrange(256)
    index.write_bytes(draw.choice([data, damaged_bytes(draw, data)]))
    file = token_files.TokenFile(path)
    assert all(0 < at < len(file.tokens) for at in file.document_starts(0, len(file.tokens)))


def weights_file(draw, path):
    data = save({"a": torch.ones(2, 3), "b": torch.ones(0)})
    end = 8 + int.from_bytes(data[:8], "little")
    header = written(path, draw, json.loads(data[8:end])).read_bytes()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    source = open_safetensors(path)
    [source.read(name) for name in source.types]


def checkpoint_manifest(draw, path):
    """With the checksum made right again, and nothing may be written outside the export."""
    shutil.copytree(CHECKPOINT, path / "saved", dirs_exist_ok=True)
    content = json.loads((CHECKPOINT / "manifest.json").read_text())
    del content["crc32"]
    key = draw.choice(["state", "state", "tensors", "shards", "step", "format_version"])
    content[key] = damaged_tree(draw, content[key])
    (path / "saved/manifest.json").write_text(json.dumps(content | {"crc32": checksum(content)}))
    export_checkpoint(path / "saved", path / "out")
    assert sorted(os.listdir(path)) == ["out", "saved"]


def agents_line(draw, path):
    assembler = wire.Assembler()
    for line in wire.to_fragments({"kind": "output", "text": ["é" * draw.choice([1, 400])]}):
        message = assembler.feed(damaged_bytes(draw, line))
        assert message is None or "kind" in message


def fuzz(parser, path):
    def too_slow(*_):
        raise TimeoutError(f"it took {CPU_SECONDS} seconds")

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY,) * 2)
    signal.signal(signal.SIGPROF, too_slow)
    faults, refused = {}, 0
    for seed in range(INPUTS):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            parser(random.Random(seed), path)
        except UserError:
            refused += 1
        except Exception as error:
            faults.setdefault(repr(error)[:120], seed)
        signal.setitimer(signal.ITIMER_PROF, 0)
    return faults, refused


PARSERS = [
    *(yaml_text, native_config, override, deepspeed_config, others_config, hostsfile),
    *(audio_manifest, squad_file, json_corpus, token_index, weights_file, checkpoint_manifest),
    agents_line,
]


@pytest.mark.parametrize("parser", PARSERS, ids=lambda parser: parser.__name__)
def test_only_our_own_errors_come_out(pool, tmp_path, request, parser):
    if parser is others_config:
        request.getfixturevalue("shared")
    ((faults, refused),) = pool.run(1, fuzz, parser, tmp_path / "input", deadline=280)
    assert not faults, "\n".join(f"seed {seed}: {fault}" for fault, seed in faults.items())
    assert refused > INPUTS / 10 or parser is agents_line
