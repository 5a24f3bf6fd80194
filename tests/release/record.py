"""Records what the importable megatrain does. `tools/record-release` runs this on a release."""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch._dynamo

import megatrain as mt
from megatrain.cli import commands
from tests.pool import Pool
from tests.release import runs, surface

WORDS = ["a", "cat", "dog", "ran", "sat", "in", "on", "the", "park", "red"]


def _prepare(release):
    """Short documents of many lengths, so that each row packs several."""
    draws = random.Random(0)
    texts = [" ".join(draws.choices(WORDS, k=draws.randint(1, 6))) for _ in range(120)]
    corpus = release / "text.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = release / "vocab.txt"
    tokenizer.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]) + "\n")
    flags = [f"--output={release / 'tokens/text'}", f"--tokenizer={tokenizer}"]
    commands(["prepare", str(corpus), *flags], standalone_mode=False)
    corpus.unlink()
    tokenizer.unlink()


def _write(path, values):
    """One entry a line, so that a diff can be read."""
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(source):
    release, pool = Path(__file__).parent / mt.__version__, Pool()
    if not Path(mt.__file__).is_relative_to(source):
        sys.exit(f"megatrain was imported from {mt.__file__}, and not from the release.")
    shutil.rmtree(release, ignore_errors=True)
    for name in ("configs", "examples"):
        shutil.copytree(source / name, release / name)
    configs = sorted((release / "configs").glob("*.yml"))
    _write(release / "settings.json", {path.name: surface.settings(path) for path in configs})
    _write(release / "signatures.json", surface.signatures())
    (release / "names.txt").write_text("\n".join(surface.names()) + "\n")
    pool.run(1, _prepare, release)
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        for job in runs.JOBS:
            runs.stop(pool, release, job, Path(scratch, job))
        for job, layout in runs.CASES:
            folder = Path(scratch, f"{job} on {layout}")
            figures[folder.name] = runs.go_on(pool, release, job, layout, folder)
    _write(release / "figures.json", figures)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
