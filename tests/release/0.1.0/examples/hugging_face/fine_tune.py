"""Fine-tunes a Hugging Face language model as it is, whole or with LoRA adapters.

megatrain launch configs/hugging-face.yml --set data.train=text.txt
"""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import megatrain as mt


class Architecture(mt.Section):
    pretrained: str
    """A causal language model: a name on the hub, or a folder."""

    lora_rank: PositiveInt | None = None
    """Train adapters of this rank, and nothing else."""


class Data(mt.Section):
    train: Path
    """A text file."""

    sequence_length: PositiveInt = 128
    """Tokens in a sample."""


class Config(mt.Config):
    architecture: Architecture
    data: Data


def build_model(folder: str, lora_rank: int | None) -> nn.Module:
    """The engine calls this without filling in any weight, and then reads each rank's part."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    if lora_rank is None:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, task_type="CAUSAL_LM"))


def loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, labels=ids).loss


def count(ids: Tensor) -> int:
    return ids[:, 1:].numel()


def main() -> None:
    config = Config.from_launcher()
    folder, length = config.architecture.pretrained, config.data.sequence_length
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    text = config.data.train.read_text(encoding="utf-8-sig")
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids)
    samples = ids.unfold(0, length, length)
    held_out = max(1, len(samples) // 20)

    rank = config.architecture.lora_rank
    engine = mt.Engine(lambda: build_model(folder, rank), loss, config, count=count, weights=folder)
    mt.Trainer(engine, samples[:-held_out], samples[-held_out:], tokens=count).run()


if __name__ == "__main__":
    main()
