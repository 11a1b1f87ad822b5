"""Full fine-tuning and LoRA beside transformers and peft, in target tokens per second.

python benchmarks/fine_tuning.py --data data/multi30k

Both sides take steps of the same number of tokens, with the same dropout and AdamW. The peer's batches are sorted by
length, so that they have almost no padding. It is timed in float32, and in bfloat16 if the processor has that.
"""

import contextlib
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import tyro
from harness import in_turn, ratios, shown, spread, timed
from subject import T5_PREFIX, T5_SMALL
from training import find_corpus, peer_modes
from workers import Worker

import transformer
from transformer.formats.detect import read_pairs

PAIRS, TOKENS, STEPS, DROPOUT = 4000, 1024, 4, 0.1
LORA_MODULES = ["q", "k", "v", "o", "wi", "wo", "wi_0", "wi_1"]  # These are the matrices that ours adapts.

Pairs = list[tuple[str, str]]


class Ours:
    def __init__(self, model: str, pairs: Pairs, rank: int) -> None:
        transformer.tune_process()
        self.pairs = pairs
        self.settings = {"init_from": model, "prefix": T5_PREFIX, "batch_tokens": TOKENS, "dropout": DROPOUT}
        self.settings |= {"lora_rank": rank} if rank else {}

    def timed_pass(self) -> float:
        """A whole short run, of which the steps after the second are timed."""
        from transformer.training.state import TrainState

        real, marks = TrainState.step, []

        def step(state: Any, *arguments: Any) -> Any:
            metrics = real(state, *arguments)
            marks.append((int(metrics.totals.tokens), time.perf_counter()))
            return metrics

        with tempfile.TemporaryDirectory() as out, mock.patch.object(TrainState, "step", step):
            # By default, so short a run would save between the timed steps.
            transformer.train(
                self.settings | {"out": out, "steps": 2 + STEPS, "save_every": 2 + STEPS}, pairs=self.pairs
            )
        return sum(tokens for tokens, _ in marks[2:]) / (marks[-1][1] - marks[1][1])


class Peer:
    def __init__(self, model: str, pairs: Pairs, rank: int, autocast: bool) -> None:
        transformer.tune_process()
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        tokenizer, self.autocast = AutoTokenizer.from_pretrained(model), autocast
        self.model = AutoModelForSeq2SeqLM.from_pretrained(model, dropout_rate=DROPOUT).train()
        if rank:
            self.model = get_peft_model(self.model, LoraConfig(r=rank, target_modules=LORA_MODULES))
        self.optimizer = torch.optim.AdamW([each for each in self.model.parameters() if each.requires_grad], fused=True)
        lengths = [[len(ids) for ids in tokenizer(list(pair)).input_ids[::-1]] for pair in pairs]
        order = sorted(range(len(pairs)), key=lengths.__getitem__)
        ends = itertools.accumulate(lengths[index][0] for index in order)
        groups = itertools.groupby(zip(order, ends, strict=True), lambda each: each[1] // TOKENS)
        buckets = [[pairs[index] for index, _ in group] for _, group in groups]
        self.batches = []
        for place in range(STEPS):
            sources, targets = zip(*buckets[len(buckets) * (2 * place + 1) // (2 * STEPS)], strict=True)
            batch = tokenizer(
                [T5_PREFIX + each for each in sources], text_target=targets, padding=True, return_tensors="pt"
            )
            batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
            self.batches.append(batch)

    def step(self, batch: Any) -> int:
        import torch

        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            loss = self.model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return int((batch["labels"] >= 0).sum())

    def timed_pass(self) -> float:
        seconds, tokens = timed(lambda: sum(map(self.step, self.batches)))
        return tokens / seconds


def main(data: Path, model: str = T5_SMALL, ranks: tuple[int, ...] = (0, 16), rounds: int = 3) -> None:
    """`data` is Multi30k's folder. A rank of 0 is full fine-tuning."""
    pairs = list(itertools.islice(read_pairs(find_corpus(data).train).rows, PAIRS))
    modes = peer_modes("auto", compiled=False)
    for rank in ranks:
        with contextlib.ExitStack() as stack:
            workers = {"ours": stack.enter_context(Worker("fine_tuning.Ours", model, pairs, rank))}
            for name, mode in modes.items():
                workers[name] = stack.enter_context(Worker("fine_tuning.Peer", model, pairs, rank, mode["autocast"]))
                workers[name].call("timed_pass")  # The first pass chooses kernels.
            speeds = in_turn({name: partial(each.call, "timed_pass") for name, each in workers.items()}, rounds)
            for name, each in speeds.items():
                lead, memory = shown(ratios(speeds["ours"], each), 2), workers[name].peak_memory_mb() or 0
                speed = shown(spread(each))
                print(f"rank {rank:2} {name:14} {speed} tokens/s, {memory:,.0f} MB; ours has {lead} times that")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
