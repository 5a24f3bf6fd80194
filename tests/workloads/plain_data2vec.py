"""data2vec 2.0 in plain PyTorch, sharing no code with megatrain, and with no dropout."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


def norm_of_channels(width, affine):
    return nn.Sequential(Swap(), nn.LayerNorm(width, elementwise_affine=affine), Swap())


def convolution(inputs, outputs, kernel, groups):
    layer = nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2, groups=groups)
    return nn.Sequential(layer, norm_of_channels(outputs, False), nn.GELU())


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attn = holder(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))
        self.mlp = holder(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))
        self.norm1, self.norm2, self.heads = nn.LayerNorm(width), nn.LayerNorm(width), heads

    def forward(self, x, bias):
        q, k, v = self.attn.qkv(x).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).reshape(x.shape)
        x = self.norm1(x + self.attn.proj(mixed))
        fed = self.mlp.fc2(F.gelu(self.mlp.fc1(x)))
        return self.norm2(x + fed), fed


class Student(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, width, layers, inputs = shape, shape.embed_dim, [], 1
        for channels, kernel, stride in shape.feature_encoder_spec:
            layer = nn.Conv1d(inputs, channels, kernel, stride, bias=False)
            layers.append(
                nn.Sequential(layer, nn.Identity(), norm_of_channels(channels, True), nn.GELU())
            )
            inputs = channels
        positions = (
            width,
            width,
            shape.conv_pos_width // shape.conv_pos_depth,
            shape.conv_pos_groups,
        )
        widths = [width] + [shape.decoder_dim] * (shape.decoder_layers - 1)
        decoding = shape.decoder_dim, shape.decoder_kernel, shape.decoder_groups
        prenet, self.blocks = (
            nn.ModuleList(Block(width, shape.num_heads) for _ in range(n))
            for n in (shape.prenet_depth, shape.depth)
        )
        audio = holder(
            local_encoder=holder(conv_layers=nn.Sequential(*layers)),
            project_features=nn.Sequential(Swap(), nn.LayerNorm(inputs), nn.Linear(inputs, width)),
            relative_positional_encoder=nn.Sequential(
                Swap(), *(convolution(*positions) for _ in range(shape.conv_pos_depth)), Swap()
            ),
            context_encoder=holder(norm=nn.LayerNorm(width), blocks=prenet),
            alibi_scale=nn.Parameter(torch.ones(1, 1, shape.num_heads, 1, 1)),
            decoder=holder(
                blocks=nn.ModuleList(convolution(n, *decoding) for n in widths),
                proj=nn.Linear(shape.decoder_dim, width),
            ),
        )
        self.modality_encoders = holder(AUDIO=audio)

    def encode(self, features, visible):
        audio, heads, rows = self.modality_encoders.AUDIO, self.shape.num_heads, len(features)
        x = features + audio.relative_positional_encoder(features * visible[..., None])
        x = audio.context_encoder.norm(x[visible].view(rows, -1, x.shape[-1]))
        places = visible.nonzero()[:, 1].view(rows, 1, -1, 1)
        slopes = 2 ** (-8 * torch.arange(1, heads + 1, dtype=x.dtype) / heads).view(-1, 1, 1)
        bias, outputs = -audio.alibi_scale[0].clamp_min(0) * slopes * (places - places.mT).abs(), []
        for block in (*audio.context_encoder.blocks, *self.blocks):
            x, fed = block(x, bias)
            outputs.append(fed)
        return x, outputs

    def forward(self, samples, mask):
        audio = self.modality_encoders.AUDIO
        features = audio.project_features(audio.local_encoder.conv_layers(samples[:, None]))
        clones = features.repeat_interleave(self.shape.clone_batch, 0)
        x = torch.randn_like(clones) * self.shape.mask_noise_std
        x[~mask] = self.encode(clones, ~mask)[0].flatten(0, 1)
        x = x.transpose(1, 2)
        for block in audio.decoder.blocks:
            y = block(x)
            x = y + x if y.shape == x.shape else y
        return features.detach(), audio.decoder.proj(x.transpose(1, 2)[mask])


class PlainData2Vec:
    """`wrap` may put the student under DDP."""

    def __init__(self, config, state, total_steps, wrap=lambda model: model):
        self.config, self.total, self.steps = config, total_steps, 0
        self.model = Student(config.architecture).to(state["blocks.0.norm1.weight"].dtype)
        self.model.load_state_dict(state)
        self.target, self.wrapped = (
            copy.deepcopy(self.model).requires_grad_(False),
            wrap(self.model),
        )
        decayed = [p for p in self.model.parameters() if p.dim() in (2, 3)]
        others = {
            "params": [p for p in self.model.parameters() if p.dim() not in (2, 3)],
            "weight_decay": 0,
        }
        self.adam = torch.optim.AdamW(
            [{"params": decayed}, others], 0, (0.9, 0.98), 1e-6, 0.01, fused=True
        )
        self.seen = []

    def loss(self, batch):
        shape = self.config.architecture
        mask = torch.zeros(len(batch.kept), batch.kept.shape[1] + batch.masked.shape[1], dtype=bool)
        features, predicted = self.wrapped(
            batch.samples, mask := mask.scatter(1, batch.masked, True)
        )
        with torch.no_grad():
            _, outputs = self.target.encode(features, torch.ones(features.shape[:2], dtype=bool))
            top = outputs[-shape.average_top_k_layers :]
            targets = sum(F.instance_norm(fed.mT).mT for fed in top) / len(top)
            targets = targets.repeat_interleave(shape.clone_batch, 0)[mask]
        self.seen.append((targets, predicted.detach()))
        return (predicted - targets).square().sum() / shape.embed_dim**0.5 / len(targets), len(
            targets
        )

    @torch.no_grad()
    def update(self):
        curve, ema, k = self.config.learning_rate_scheduler, self.config.training.ema, self.steps
        self.spreads = [
            (torch.cat(rows).var(0) + 1e-6).sqrt().mean().item()
            for rows in zip(*self.seen, strict=True)
        ]
        gradients = [p.grad for p in self.model.parameters()]
        torch._foreach_div_(gradients, max(1, nn.utils.get_total_norm(gradients).item()))
        warmup = int(curve.learning_rate_warmup_fraction * self.total)
        done = (k + 1 - warmup) / (self.total - warmup)
        for group in self.adam.param_groups:
            group["lr"] = curve.learning_rate * (
                (k + 1) / warmup if k < warmup else (1 + math.cos(math.pi * done)) / 2
            )
        self.adam.step()
        self.adam.zero_grad()
        keep = ema.decay + (ema.final_decay - ema.decay) * k / self.total
        torch._foreach_lerp_(
            list(self.target.parameters()), list(self.model.parameters()), 1 - keep
        )
        self.steps, self.seen = k + 1, []
