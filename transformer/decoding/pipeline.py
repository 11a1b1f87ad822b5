"""Preprocessing and postprocessing for one set of options: lines become sentences, and hypotheses become text."""

import contextlib
import hashlib
import itertools
import math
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
from transformer.formats.lines import check_text
from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.search.state import Sentence
from transformer.storage.folder import GenerationConfig
from transformer.terminal import note
from transformer.text.languages import join_sentences
from transformer.text.normalize import CorpusStatistics, has_words
from transformer.text.placeholders import loses_placeholder
from transformer.text.sentences import base_language, split_sentences, split_to_fit
from transformer.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from transformer.decoding.segmenting import LinePlan

MIN_TOKENS_AFTER_PREFIX = 8
LENGTH_OPTIONS = ("min_length", "max_length", "max_source_length")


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

    def passages(self, results: list[list[Hypothesis]]) -> list[Passage | str]:
        best = (hypotheses[0].ids for hypotheses in results)
        parts = zip(self.parts, self.model_texts, strict=True)
        return [part if isinstance(part, str) else Passage(text, part.ids, next(best)) for part, text in parts]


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
        self._max_source_length = options.max_source_length or generation_config.max_source_length
        self._has_warned = False
        self._language = base_language(options.language)
        # A prompt is left as it is, unless the run was trained on normalised prompts.
        learnt_normalized = generation_config.source_habits and generation_config.options.get("task") == "generate"
        self._normalize = str if options.task == "generate" and not learnt_normalized else normalize
        self._translates = options.task == "translate"
        # A source without words is copied, unless the model may have been trained on them, as for arithmetic.
        self._copies_wordless = self._translates and not corpus_stats.is_common(corpus_stats.wordless)
        prefix = tokenizer.encode_source([check_text(options.prefix, "--prefix")])[0]
        if options.prefix and len(prefix) + MIN_TOKENS_AFTER_PREFIX > self._max_source_length:
            raise TransformerError(f"--prefix leaves no room in a source of {self._max_source_length} tokens.")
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
        sources = [
            self._normalize(check_text(text, f"Line {number}")) for number, text in enumerate(texts, lines_before + 1)
        ]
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
        if len(ids) <= self._max_source_length:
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

    def translate(self, lines: Sequence[Line]) -> Iterator[Translation]:
        """Yield the translations in order, each as soon as it and those before it are done."""
        with contextlib.closing(self._decode_lines(lines)) as decoded:
            if self.options.details:
                from transformer.decoding.details import with_details  # Compiling its regexes would slow every start.

                yield from with_details(decoded, self._engine.model, self._tokenizer, self._translates)
            else:
                yield from (each.translation for each in decoded)

    def _decode_lines(self, lines: Sequence[Line]) -> Generator[Decoded, None, None]:
        with contextlib.closing(self._search_lines(lines)) as hypotheses:
            for line in lines:
                if line.warning and not self._has_warned:
                    self._has_warned = True
                    note(line.warning)
                results = list(itertools.islice(hypotheses, len(line.sentences)))
                translation = self.assemble(line, results)
                yield Decoded(line.text, line.passages(results), translation)

    def _search_lines(self, lines: Sequence[Line]) -> Generator[list[Hypothesis], None, None]:
        return self.search([sentence for line in lines for sentence in line.sentences])

    def search(self, sentences: Sequence[Sentence]) -> Generator[list[Hypothesis], None, None]:
        return self._engine.generate(sentences, self.options)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A tokenizer holds about a hundred bytes for each character of a batch.
        chunks = chunked_by_size((self.options.prefix + text for text in texts), len, CHUNK_CHARACTERS)
        return [ids for chunk in chunks for ids in self._tokenizer.encode_source(chunk)]

    def _truncate(self, ids: list[int], line_index: int) -> Line:
        limit = self._max_source_length
        warning = (
            f"Warning: line {line_index + 1:,} has {len(ids):,} tokens, and only the first {limit:,} are "
            "read. Every such line gets the flag too_long."
        )
        return Line([self._make_sentence(ids[: limit - 1] + ids[-1:], line_index, 0)], ("too_long",), warning)

    def _split_line(self, tag: str, text: str) -> list[tuple[str, list[int]]]:
        def fits(chunk: str) -> bool:
            return len(self._encode([tag + chunk])[0]) <= self._max_source_length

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

    def assemble(self, line: Line, results: list[list[Hypothesis]]) -> Translation:
        """Build a line's translation. `results` has the hypotheses for each of its sentences."""
        if not line.parts and line.plan is None:
            return Translation()
        if not all(hypotheses and math.isfinite(hypotheses[0].log_prob) for hypotheses in results):
            raise NoFiniteScore("No output has a finite score: the model is broken, or the options ban every token.")
        # The nth best of a split line joins the nth best of each of its sentences.
        alternatives = [self._alternative(line, nth) for nth in (zip(*results, strict=False) if results else [()])]
        sources = [sentence.ids for sentence in line.sentences]
        outputs = [hypotheses[0].ids for hypotheses in results]
        best, pairs = alternatives[0], zip(sources, outputs, strict=True)
        flags = {
            "truncated": any(ids[-1] != self._engine.special.end for ids in outputs),
            "repetition": any(has_repetition(output) and not has_repetition(source) for source, output in pairs),
            "unknown_tokens": any(self._tokenizer.unknown_id in ids for ids in sources + outputs),
            "lost_span": self._translates and not self.options.protect and loses_placeholder(line.text, best.text),
        }
        return Translation(
            best.text,
            best.score,
            input_tokens=sum(map(len, sources)),
            output_tokens=best.output_tokens,
            flags=[*line.flags, *(name for name, raised in flags.items() if raised and name not in line.flags)],
            n_best=alternatives if self.options.n_best > 1 else [],
        )

    def _alternative(self, line: Line, hypotheses: Sequence[Hypothesis]) -> Alternative:
        return Alternative(
            self._join_parts(line, self._part_texts(line, hypotheses)),
            score=math.fsum(hypothesis.log_prob for hypothesis in hypotheses),
            ranking_score=math.fsum(hypothesis.rank for hypothesis in hypotheses),
            output_tokens=sum(len(hypothesis.ids) for hypothesis in hypotheses),
        )

    def _part_texts(self, line: Line, hypotheses: Sequence[Hypothesis]) -> list[str]:
        decoded = (self._tokenizer.decode_output(hypothesis.ids) for hypothesis in hypotheses)
        return [part if isinstance(part, str) else next(decoded) for part in line.parts]

    def _join_parts(self, line: Line, texts: list[str]) -> str:
        return texts[0] if len(texts) == 1 else join_sentences(texts)


def is_blank(text: str) -> bool:
    return not text.replace("\ufeff", "").strip()
