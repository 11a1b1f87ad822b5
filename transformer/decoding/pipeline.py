"""Preprocessing and postprocessing for one set of options: lines become sentences, and hypotheses become text."""

import contextlib
import hashlib
import itertools
import math
import operator
import os
import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from transformer.decoding.options import DecodeOptions, check_lengths, max_tokens
from transformer.decoding.results import (
    Alternative,
    Decoded,
    NoFiniteScore,
    Passage,
    Translation,
    has_repetition,
)
from transformer.engine.engine import Engine
from transformer.engine.request import Hypothesis
from transformer.errors import TransformerError
from transformer.formats.lines import check_text, check_texts
from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.search.options import SearchOptions
from transformer.search.state import Sentence
from transformer.storage.folder import GenerationConfig
from transformer.terminal import note
from transformer.text.languages import join_sentences
from transformer.text.normalize import CorpusStatistics, has_words
from transformer.text.placeholders import loses_placeholder
from transformer.text.sentences import base_language, split_sentences, split_to_fit
from transformer.tokenizers.base import REPLACEMENT_CHARACTER, Tokenizer

if TYPE_CHECKING:
    from transformer.decoding.segmenting import LinePlan

MIN_TOKENS_AFTER_PREFIX = 8
UNSTABLE_TOKENS = 2  # A tokenizer may join or respace this many tokens at the end when more follow.
LENGTH_OPTIONS = ("min_length", "max_length", "max_source_length")
OUTPUT_FLAGS = ("truncated", "repetition", "unknown_tokens", "lost_span")

Batch = list[list[Hypothesis]]  # The hypotheses of some consecutive sentences.
Search = Callable[[Sequence[Sentence], SearchOptions, bytes | None], Generator[Batch, None, None]]
Output = tuple[list[Hypothesis], str]  # A sentence's hypotheses, and the text of the best.


class Line(NamedTuple):
    """A tokenised line."""

    # A blank line has no parts, and a split line has several. A string is a part that is copied instead of decoded.
    parts: list[Sentence | str]
    flags: tuple[str, ...] = ()
    warning: str = ""  # A pipeline prints only its first warning.
    text: str = ""  # The user's original line.
    model_texts: tuple[str, ...] = ()  # The model's input for each part, without the prefix or a language tag.
    plan: "LinePlan | None" = None  # It is set if the line has several segments, or something to keep.

    @property
    def sentences(self) -> list[Sentence]:
        return [part for part in self.parts if isinstance(part, Sentence)]

    def part_texts(self, by_sentence: list[str]) -> list[str]:
        """Put the copied parts among the sentences' outputs."""
        if len(by_sentence) == len(self.parts):
            return by_sentence
        decoded = iter(by_sentence)
        return [part if isinstance(part, str) else next(decoded) for part in self.parts]

    def passages(self, outputs: list[Output]) -> list[Passage | str]:
        best = ((hypotheses[0].ids, hypotheses[0].token_log_probs) for hypotheses, _ in outputs)
        parts = zip(self.parts, self.model_texts, strict=True)
        return [part if isinstance(part, str) else Passage(text, part.ids, *next(best)) for part, text in parts]


class Pipeline:
    """It gives the model each line whole, if it fits. `SegmentingPipeline` adds what a translation needs."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        generation_config: GenerationConfig,
        normalize: Callable[[str], str],
        options: DecodeOptions,
    ) -> None:
        self._engine, self._tokenizer = engine, tokenizer
        self._generation_config, self.options = generation_config, options
        config = engine.model.model_def.config
        corpus_stats = generation_config.source_habits or CorpusStatistics()
        check_lengths(config, **{name: getattr(options, name) for name in LENGTH_OPTIONS})
        self._max_tokens = max_tokens(config)
        self.max_source_length = options.max_source_length or generation_config.max_source_length
        self._has_warned = False
        self._language = base_language(options.language)
        # A prompt is left as it is, unless the run was trained on normalised prompts.
        learnt_normalized = generation_config.source_habits and generation_config.options.get("task") == "generate"
        self._normalize = str if options.task == "generate" and not learnt_normalized else normalize
        self._translates = options.task == "translate"
        # A source without words is copied, unless the model may have been trained on them, as for arithmetic.
        self._copies_wordless = self._translates and not corpus_stats.is_common(corpus_stats.wordless)
        prefix = tokenizer.encode_source([check_text(options.prefix, "--prefix")])[0]
        if options.prefix and len(prefix) + MIN_TOKENS_AFTER_PREFIX > self.max_source_length:
            raise TransformerError(f"--prefix leaves no room in a source of {self.max_source_length} tokens.")
        # Every output begins with these tokens, such as a language token.
        self._start_tokens = (tokenizer.needs_languages and tokenizer.target_start) or generation_config.forced_first
        if options.forced_start and not self._start_tokens:
            self._start_tokens = tokenizer.target_start  # They come before the forced text, so they are forced too.
        if options.max_length and options.max_length <= len(self._start_tokens):
            raise TransformerError(f"--max-length {options.max_length} leaves no room after the model's first token.")
        (encoded,) = tokenizer.encode_target([check_text(options.forced_start, "--forced-start")])
        forced = encoded[len(tokenizer.target_start) : -1]
        if len(self._start_tokens) + len(forced) >= (options.max_length or self._max_tokens):
            raise TransformerError(f"--forced-start has {len(forced)} tokens, which leaves no room for more.")
        self._forced_start = tuple(forced)

    def source_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Normalise and tokenise each text, with the prefix, and without splitting it."""
        return self._encode([self._normalize(text) for text in texts])

    def target_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer.encode_target(texts)

    def prepare(self, texts: Sequence[str], lines_before: int = 0, allow_copy: bool = True) -> list[Line]:
        """Tokenise a window. Line numbers, which seed sampling, start after `lines_before`."""
        check_texts(texts, "Line", lines_before + 1)
        sources = list(map(self._normalize, texts))
        encoded = enumerate(zip(texts, sources, self._encode(sources), strict=True), lines_before)
        return [self._prepare_line(text, source, ids, index, allow_copy) for index, (text, source, ids) in encoded]

    def _prepare_line(self, text: str, source: str, ids: list[int], index: int, allow_copy: bool) -> Line:
        """`source` is the normalised text, and `ids` are its tokens."""
        tag, rest = self._tokenizer.split_language_tag(source)
        if is_blank(rest):
            return Line([])
        copies = allow_copy and self._copies_wordless
        flags = ("no_words",) if self._translates and not has_words(rest) else ()
        if flags and copies and not self._forced_start:
            return Line([(rest if tag else text).strip()], flags, text=text, model_texts=(rest,))
        if len(ids) <= self.max_source_length:
            return Line([self._make_sentence(ids, index, 0)], flags, text=text, model_texts=(rest,))
        # The answers for a text's parts add up only to a translation, and not to a summary or an answer.
        if not (self._translates or self.options.split_sentences):
            return self._truncate(ids, index)._replace(text=text, model_texts=(rest,))
        chunks = self._split_line(tag, rest)
        parts = [
            chunk
            if copies and not has_words(chunk) and not (part == 0 and self._forced_start)
            else self._make_sentence(chunk_ids, index, part)
            for part, (chunk, chunk_ids) in enumerate(chunks)
        ]
        return Line(parts, ("split", *flags), text=text, model_texts=tuple(chunk for chunk, _ in chunks))

    def translate(self, lines: Sequence[Line], search: Search | None = None) -> Generator[Translation, None, None]:
        """Yield the translations in order, each as soon as it and those before it are done.

        A server gives its own `search`, which waits on the engine's queue.
        """
        with contextlib.closing(self._decode_lines(lines, search or self._engine.generate_batches)) as decoded:
            if self.options.details:
                from transformer.decoding.details import with_details  # Compiling its regexes would slow every start.

                results = (Decoded(line.text, line.passages(outputs), each) for line, outputs, each in decoded)
                yield from with_details(results, self._engine.model, self._tokenizer, self._translates)
            else:
                yield from map(operator.itemgetter(2), decoded)

    def _decode_lines(
        self, lines: Sequence[Line], search: Search
    ) -> Generator[tuple[Line, list[Output], Translation], None, None]:
        by_line = [line.sentences for line in lines]
        with contextlib.closing(self._search_lines(lines, list(itertools.chain(*by_line)), search)) as batches:
            remaining = itertools.chain.from_iterable(map(self.detokenize, batches))
            for line, sentences in zip(lines, by_line, strict=True):
                if line.warning and not self._has_warned:
                    self._has_warned = True
                    note(line.warning)
                outputs = list(itertools.islice(remaining, len(sentences)))
                yield line, outputs, self.assemble(line, outputs)

    def _search_lines(
        self, lines: Sequence[Line], sentences: list[Sentence], search: Search
    ) -> Generator[Batch, None, None]:
        return search(sentences, self.options, None)

    def searches(self) -> list[tuple[DecodeOptions, bytes | None]]:
        """The options and word edges of each search that this pipeline may run."""
        return [(self.options, None)]

    def stable_text(self, ids: list[int]) -> str:
        """The start of an unfinished output's text, which later tokens can't change."""
        texts = [
            self._tokenizer.decode_output(ids[: len(ids) - count])
            for count in range(min(UNSTABLE_TOKENS + 1, len(ids) + 1))
        ]
        return os.path.commonprefix(texts).rstrip(f" {REPLACEMENT_CHARACTER}")  # noqa: RUF071

    def search(self, sentences: Sequence[Sentence]) -> Generator[list[Hypothesis], None, None]:
        return self._engine.generate(sentences, self.options)

    def detokenize(self, batch: Batch) -> Iterator[Output]:
        texts = self._tokenizer.decode_outputs([hypotheses[0].ids if hypotheses else [] for hypotheses in batch])
        return zip(batch, texts, strict=True)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A tokenizer holds about a hundred bytes for each character of a batch.
        chunks = chunked_by_size((self.options.prefix + text for text in texts), len, CHUNK_CHARACTERS)
        return [ids for chunk in chunks for ids in self._tokenizer.encode_source(chunk)]

    def _truncate(self, ids: list[int], line_index: int) -> Line:
        limit = self.max_source_length
        warning = (
            f"Warning: line {line_index + 1:,} has {len(ids):,} tokens, and only the first {limit:,} are "
            "read. Every such line gets the flag too_long."
        )
        return Line([self._make_sentence(ids[: limit - 1] + ids[-1:], line_index, 0)], ("too_long",), warning)

    def _split_line(self, tag: str, text: str) -> list[tuple[str, list[int]]]:
        def fits(chunk: str) -> bool:
            return len(self._encode([tag + chunk])[0]) <= self.max_source_length

        chunks = [chunk for sentence in split_sentences(text, self._language) for chunk in split_to_fit(sentence, fits)]
        return list(zip(chunks, self._encode([tag + chunk for chunk in chunks]), strict=True))

    def _make_sentence(self, ids: list[int], line_index: int, part: int) -> Sentence:
        options, config = self.options, self._generation_config
        forced = self._forced_start if part == 0 else ()
        output_prefix = self._start_tokens + forced
        default_limit = min(2 * len(ids) + config.length_margin, config.max_output_length) + len(forced)
        max_new_tokens = options.max_length or min(
            max(default_limit, options.min_length + 1, len(output_prefix) + 1), self._max_tokens
        )
        sentence = Sentence(ids, max_new_tokens, output_prefix, free=len(self._start_tokens))
        if not options.sample:
            return sentence
        digest = hashlib.sha256(f"{options.seed} {line_index} {part}".encode()).digest()
        return sentence._replace(seed=struct.unpack_from("<II", digest))

    def assemble(self, line: Line, outputs: list[Output]) -> Translation:
        """Build a line's translation from the outputs for its sentences."""
        if not line.parts and line.plan is None:
            return Translation()
        end, unknown = self._engine.special.end, self._tokenizer.unknown_id
        log_probs, texts, input_tokens, output_tokens = [], [], 0, 0
        truncated = repetition = unknown_tokens = False
        for sentence, (hypotheses, text) in zip(line.sentences, outputs, strict=True):
            if not (hypotheses and math.isfinite(hypotheses[0].log_prob)):
                raise NoFiniteScore(
                    "No output has a finite score: the model is broken, or the options ban every token."
                )
            source, (output, log_prob, _, _) = sentence.ids, hypotheses[0]
            log_probs.append(log_prob)
            texts.append(text)
            input_tokens, output_tokens = input_tokens + len(source), output_tokens + len(output)
            truncated |= output[-1] != end
            repetition |= has_repetition(output) and not has_repetition(source)
            unknown_tokens |= unknown is not None and (unknown in source or unknown in output)
        text = self._join_parts(line, line.part_texts(texts))
        lost_span = self._translates and not self.options.protect and loses_placeholder(line.text, text)
        flags, raised = list(line.flags), (truncated, repetition, unknown_tokens, lost_span)
        if any(raised):
            flags += [name for name in itertools.compress(OUTPUT_FLAGS, raised) if name not in line.flags]
        n_best = self._alternatives(line, outputs) if self.options.n_best > 1 else []
        return Translation(text, math.fsum(log_probs), input_tokens, output_tokens, flags, n_best)

    def _alternatives(self, line: Line, outputs: list[Output]) -> list[Alternative]:
        """The nth best of a split line joins the nth best of each of its sentences."""
        return [
            Alternative(
                self._join_parts(line, line.part_texts([self._tokenizer.decode_output(each.ids) for each in nth])),
                score=math.fsum(each.log_prob for each in nth),
                ranking_score=math.fsum(each.rank for each in nth),
                output_tokens=sum(len(each.ids) for each in nth),
            )
            for nth in (zip(*(hypotheses for hypotheses, _ in outputs), strict=False) if outputs else [()])
        ]

    def _join_parts(self, line: Line, texts: list[str]) -> str:
        return texts[0] if len(texts) == 1 else join_sentences(texts)


def is_blank(text: str) -> bool:
    return not text.replace("\ufeff", "").strip()
