"""The peer: `torch.nn.Transformer` with our sizes, loss, optimizer and dropout sites, on bucketed batches."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import spread, timed
from torch import nn

from transformer import tune_process
from transformer.data.batching import RowShape
from transformer.data.store import TokenStore, open_store
from transformer.model.config import ModelConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PASSES = 3


class Peer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        angles = torch.arange(2048)[:, None] / 10_000 ** (torch.arange(0, config.width, 2) / config.width)
        self.positions = nn.Buffer(torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.dropout = nn.Dropout(config.dropout)
        sizes = config.width, config.heads, config.encoder_layers, config.decoder_layers, config.feed_forward
        self.layers = nn.Transformer(*sizes, config.dropout, batch_first=True, norm_first=config.norm_position == "pre")
        # The paper drops neither attention weights nor the feed-forward network's hidden layer.
        for module in list(self.layers.modules()):
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout = nn.Identity()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        scaled = self.embedding(tokens) * math.sqrt(self.embedding.embedding_dim)
        return self.dropout(scaled + self.positions[: tokens.shape[1]])

    def forward(self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        padding = source == 0
        future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool, device=target.device).triu(1)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": future}
        hidden = self.layers(self.embed(source), self.embed(target), tgt_is_causal=True, **masks)
        logits = hidden.flatten(0, 1) @ self.embedding.weight.T
        return nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=0, label_smoothing=0.1)


def bucketed_batches(store: TokenStore, tokens: int, count: int) -> list[list[torch.Tensor]]:
    """Batches of pairs of like length, taken evenly from the shortest to the longest."""
    sources, targets = store.source.lengths, store.target.lengths
    order = np.lexsort((sources, targets))
    buckets = np.split(order, np.searchsorted(np.cumsum(targets[order]), np.arange(tokens, targets.sum(), tokens)))
    batches = []
    for place in (np.arange(count) + 0.5) / count:
        pairs = buckets[int(place * len(buckets))]
        batch = store.batch([[pair] for pair in pairs], RowShape(sources[pairs].max(), targets[pairs].max()), 1)
        labels = batch.labels
        batches.append([torch.tensor(a).long().to(DEVICE) for a in (batch.source.tokens, batch.target.tokens, labels)])
    return batches


def bfloat16_speedup() -> dict[str, Any]:
    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.randn(512, 512, dtype=dtype, device=DEVICE)
        return min(timed(lambda: (matrix @ matrix.T).sum().item())[0] for _ in range(4))

    return {"speedup": seconds(torch.float32) / seconds(torch.bfloat16)}


class Trainer:
    """Is warmed up for `passes` passes of `steps` steps each."""

    def __init__(
        self, config: ModelConfig, data: Path, tokens: int, steps: int, passes: int, autocast: bool, compiled: bool
    ) -> None:
        tune_process()  # The allocator that ours trains with.
        torch.manual_seed(0)
        self.model, self.autocast = Peer(config).to(DEVICE), autocast
        self.loss_of = torch.compile(self.model, dynamic=True) if compiled else self.model
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-4, (0.9, 0.98), 1e-9, fused=True)
        batches = bucketed_batches(open_store(data, config.vocab_size), tokens, steps * passes)
        self.passes = [batches[first::passes] for first in range(passes)]  # Each has short batches and long ones.
        self.first_seconds, _ = timed(lambda: int(self.step(batches[-1])))
        # A new shape may be compiled, or have kernels chosen for it. That isn't training, so it isn't timed.
        for batch in batches[:-1] if compiled or autocast or DEVICE == "cuda" else []:
            int(self.step(batch))

    def description(self) -> dict[str, Any]:
        return {"first_step_seconds": self.first_seconds}

    def step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        """Returns the number of target tokens. Reading it waits for a GPU, so a pass does that only at its end."""
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast):
            loss = self.loss_of(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return (batch[2] != 0).sum()

    def timed_pass(self) -> dict[str, float]:
        seconds, tokens = timed(lambda: int(sum(map(self.step, self.passes.pop()))))
        return {"tokens_per_second": tokens / seconds}


def train(config: ModelConfig, data: Path, tokens: int, steps: int, autocast: bool, compiled: bool) -> dict[str, Any]:
    trainer = Trainer(config, data, tokens, steps, PASSES, autocast, compiled)
    speeds = [trainer.timed_pass()["tokens_per_second"] for _ in range(PASSES)]
    return trainer.description() | {"tokens_per_second": spread(speeds)}
