"""One set of options applied to text: lines become the engine's sentences, and its results become lines."""

import contextlib
import hashlib
import itertools
import math
import struct
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from transformer.data.lines import check_text
from transformer.decoding.engine.calls import Hypothesis
from transformer.decoding.engine.queue import Engine
from transformer.decoding.options import MAX_LENGTH, DecodeOptions
from transformer.decoding.results import Alternative, Translation, loops, one_line
from transformer.decoding.search.settings import Sentence
from transformer.errors import TransformerError
from transformer.storage.folder import Usage
from transformer.text.scripts import join_sentences
from transformer.text.sentences import split_sentences, split_to_fit
from transformer.text.tokenizer import Tokenizer

ROOM_AFTER_PREFIX = 8


class Line(NamedTuple):
    sentences: list[Sentence]  # None for a blank line, and several for one that was split.
    too_long: bool = False


class Request:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, usage: Usage, options: DecodeOptions) -> None:
        self._engine, self._tokenizer, self._usage, self.options = engine, tokenizer, usage, options
        prefix = tokenizer.encode_source([check_text(options.prefix, "--prefix")])[0]
        if len(prefix) + ROOM_AFTER_PREFIX > usage.max_source_length:
            raise TransformerError(f"--prefix leaves no room in the model's {usage.max_source_length} source tokens.")
        forced = tokenizer.encode_target([check_text(options.forced_start, "--forced-start")])[0][:-1]
        if len(forced) >= (options.max_length or MAX_LENGTH):
            raise TransformerError(f"--forced-start has {len(forced)} tokens, which leaves no room for more.")
        self._forced = tuple(forced)

    def prepare(self, texts: Sequence[str], first_number: int = 0) -> list[Line]:
        """Tokenise a window. `first_number` counts the lines before it."""
        for number, text in enumerate(texts, first_number + 1):
            check_text(text, f"Line {number}")
        lines = []
        for number, (text, ids) in enumerate(zip(texts, self._encode(texts), strict=True), first_number):
            tag, rest = self._tokenizer.split_language_tag(text)
            too_long = len(ids) > self._usage.max_source_length
            if not rest.replace("\ufeff", "").strip():
                lines.append(Line([]))
                continue
            parts = self._split(tag, rest) if too_long or self.options.split_sentences else [ids]
            lines.append(Line([self._sentence(part, number, index) for index, part in enumerate(parts)], too_long))
        return lines

    def translate(self, lines: Sequence[Line]) -> Iterator[Translation]:
        """In order, each as soon as it and those before it are done."""
        sentences = [sentence for line in lines for sentence in line.sentences]
        with contextlib.closing(self.search(sentences)) as results:
            for line in lines:
                yield self.assemble(line, list(itertools.islice(results, len(line.sentences))))

    def search(self, sentences: Sequence[Sentence]) -> Generator[list[Hypothesis], None, None]:
        return self._engine.run(sentences, self.options)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer.encode_source([self.options.prefix + text for text in texts])

    def _split(self, tag: str, text: str) -> list[list[int]]:
        def fits(part: str) -> bool:
            return len(self._encode([tag + part])[0]) <= self._usage.max_source_length

        sentences = split_sentences(text, self.options.language)
        return self._encode([tag + part for sentence in sentences for part in split_to_fit(sentence, fits)])

    def _sentence(self, ids: list[int], line_number: int, part: int) -> Sentence:
        options, usage = self.options, self._usage
        natural = min(2 * len(ids) + usage.length_margin, usage.max_output_length) + len(self._forced)
        cap = options.max_length or min(max(natural, options.min_length + 1), MAX_LENGTH)
        if not options.sample:
            return Sentence(ids, cap, self._forced)
        digest = hashlib.sha256(f"{options.seed} {line_number} {part}".encode()).digest()
        return Sentence(ids, cap, self._forced, struct.unpack_from("<II", digest))

    def assemble(self, line: Line, parts: list[list[Hypothesis]]) -> Translation:
        if not parts:
            return Translation()
        if not all(hypotheses and math.isfinite(hypotheses[0].log_prob) for hypotheses in parts):
            raise TransformerError("No output has a finite score: the weights are broken, or the rules ban all.")
        # The nth best of a split line joins the nth best of each of its sentences.
        alternatives = [self._joined(hypotheses) for hypotheses in zip(*parts, strict=False)]
        sources = [sentence.ids for sentence in line.sentences]
        outputs = [hypotheses[0].ids for hypotheses in parts]
        flags = {
            "split": line.too_long,
            "truncated": any(ids[-1] != self._engine.special.end for ids in outputs),
            "repetition": any(loops(out) and not loops(ids) for ids, out in zip(sources, outputs, strict=True)),
            "unknown_tokens": any(self._tokenizer.unknown_id in ids for ids in sources + outputs),
        }
        best = alternatives[0]
        return Translation(
            best.text,
            best.score,
            input_tokens=sum(map(len, sources)),
            output_tokens=best.output_tokens,
            flags=[name for name, raised in flags.items() if raised],
            n_best=alternatives if self.options.n_best > 1 else [],
        )

    def _joined(self, parts: Sequence[Hypothesis]) -> Alternative:
        texts = [one_line(self._tokenizer.decode(part.ids)) for part in parts]
        return Alternative(
            texts[0] if len(texts) == 1 else join_sentences(texts),
            score=sum(part.log_prob for part in parts),
            ranking_score=sum(part.rank for part in parts),
            output_tokens=sum(len(part.ids) for part in parts),
        )
