import os
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from megatrain.checkpoint import export_checkpoint
from megatrain.trainer.metrics_file import read_records
from tests.workloads.tiny import WORDS, byte_pairs

ROOT = Path(__file__).parents[2]


def run_script(folder, overrides):
    os.chdir(folder)
    flags = [f"--set={change}" for change in overrides]
    sys.argv = ["fine_tune.py", str(ROOT / "configs/hugging-face.yml"), *flags]
    runpy.run_path(str(ROOT / "examples/hugging_face/fine_tune.py"), run_name="__main__")


@pytest.mark.parametrize("rank", ["null", 4])
def test_the_export_has_the_loss_that_training_reached(pool, tmp_path, rank):
    shape = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(shape)
    model.save_pretrained(byte_pairs(tmp_path / "model"))
    (tmp_path / "text").write_text(text := " ".join(WORDS * 20))
    overrides = ["architecture.pretrained=model", f"architecture.lora_rank={rank}"]
    overrides += ["data={train: text, sequence_length: 8}", "scheduler.learning_rate=0.02"]
    pool.run(2, run_script, tmp_path, overrides)
    *_, last = read_records(tmp_path / "runs/hugging-face/metrics.jsonl")

    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(text).input_ids
    samples = torch.tensor(ids).unfold(0, 8, 8)
    held_out = samples[-(len(samples) // 20) :]
    before = model(held_out, labels=held_out).loss.item()
    export_checkpoint(tmp_path / "runs/hugging-face/checkpoints", tmp_path / "out")
    if rank == "null":
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    else:
        model = peft.PeftModel.from_pretrained(model, tmp_path / "out")
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(
        last["eval_loss"], abs=1e-5
    )
    assert last["eval_loss"] < before - 0.005
