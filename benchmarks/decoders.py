"""Each toolkit as a decoder of lines, text in and text out. Each is imported only in its own worker."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from harness import CORES, timed
from subject import Subject

import transformer

MAX_TOKENS, LENGTH_MARGIN = 256, 16
Output = tuple[str, int]  # The text, and its tokens with end-of-sentence.


class Pass(NamedTuple):
    texts: list[str]
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Decoder(ABC):
    def __init__(self, subject: Subject, tuned: bool) -> None:
        self.prefix = subject.prefix
        if tuned:
            transformer.tune_process()

    @abstractmethod
    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]: ...

    def warm_up(self, lines: Sequence[str], beam: int) -> None:
        self.decode(lines[: 2 * CORES], beam, 2)

    def all_at_once(self, lines: Sequence[str], beam: int, batch: int | None) -> Pass:
        return _pass(*timed(lambda: self.decode(lines, beam, batch)))

    def one_at_a_time(self, lines: Sequence[str]) -> Pass:
        return _pass(*timed(lambda: [self.decode([line], 1, None)[0] for line in lines]))

    def from_threads(self, lines: Sequence[str], threads: int) -> Pass:
        with ThreadPoolExecutor(threads) as pool:
            return _pass(*timed(lambda: list(pool.map(lambda line: self.decode([line], 1, None)[0], lines))))


class Ours(Decoder):
    def __init__(self, subject: Subject, tuned: bool, precision: str) -> None:
        super().__init__(subject, tuned)
        self.model = transformer.load(subject.model, precision=precision)

    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]:
        found = self.model.translate_detailed(lines, beam=beam, prefix=self.prefix)
        return [(each.text, each.output_tokens) for each in found]

    def warm_up(self, lines: Sequence[str], beam: int) -> None:
        """The first line of the output needs both programs, in the shapes of the whole input."""
        next(self.model.stream(lines, beam=beam, prefix=self.prefix))

    def description(self) -> str:
        from transformer.decoding.translator import ready_model

        return f"{self.model.precision}, {ready_model(self.model).placed.network.kernels.description}"

    def source_tokens(self, lines: Sequence[str]) -> int:
        return sum(map(len, self.model.tokenizer.encode_source([self.prefix + line for line in lines])))


class CTranslate2(Decoder):
    def __init__(self, subject: Subject, tuned: bool, precision: str, folder: Path, replicas: int) -> None:
        super().__init__(subject, tuned)
        sys.modules.update(dict.fromkeys(("torch", "transformers")))  # Unneeded imports would count as its memory.
        from ctranslate2 import Translator
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        threads = {"inter_threads": replicas, "intra_threads": CORES // replicas}
        self.model = Translator(str(folder), compute_type=precision, **threads)

    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]:
        pieces = [each.tokens for each in self.tokenizer.encode_batch([self.prefix + line for line in lines])]
        cap = _cap(max(map(len, pieces)))
        found = self.model.translate_batch(pieces, beam_size=beam, max_batch_size=batch or 0, max_decoding_length=cap)
        outputs = [list(map(self.tokenizer.token_to_id, result.hypotheses[0])) for result in found]
        return [(self.tokenizer.decode(ids), len(ids) + 1) for ids in outputs]


class Transformers(Decoder):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, tuned=True)  # PyTorch allocates anew at every step, and so gains most.
        import torch
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(subject.model)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(subject.model, dtype=torch.float32).eval()

    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]:
        tokenizer, found = self.tokenizer, {}
        order = sorted(range(len(lines)), key=lambda index: len(tokenizer.tokenize(lines[index])))
        search = {"num_beams": beam, "early_stopping": True} if beam > 1 else {}
        for start in range(0, len(order), batch or 1):
            chosen = order[start : start + (batch or 1)]
            inputs = tokenizer([self.prefix + lines[index] for index in chosen], padding=True, return_tensors="pt")
            cap = _cap(inputs.input_ids.shape[1])
            outputs = self.model.generate(**inputs, max_new_tokens=cap, **search)[:, 1:].tolist()
            for index, ids in zip(chosen, outputs, strict=True):
                length = sum(1 for _ in itertools.takewhile(lambda token: token != tokenizer.eos_token_id, ids))
                found[index] = tokenizer.decode(ids, skip_special_tokens=True), min(length + 1, cap)
        return [found[index] for index in range(len(lines))]


def convert_for_ctranslate2(subject: Subject, folder: Path) -> dict[str, Any]:
    if subject.is_run:
        from transformer.interop.exporting import export
        from transformer.loading import read_model

        export(read_model(subject.model), "ctranslate2", folder)
    else:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(subject.model, copy_files=["tokenizer.json"]).convert(str(folder))
    return {}


def _cap(longest_source: int) -> int:
    """About ours. With more, one output that loops would keep a peer's nearly empty batch going."""
    return min(2 * longest_source + LENGTH_MARGIN, MAX_TOKENS)


def _pass(seconds: float, outputs: list[Output]) -> Pass:
    return Pass([text for text, _ in outputs], sum(tokens for _, tokens in outputs), seconds)
