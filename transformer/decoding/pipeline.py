"""One set of options applied to text: lines become the engine's sentences, and its results become lines."""

import contextlib
import hashlib
import itertools
import math
import re
import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from transformer.decoding.options import DecodeOptions, check_lengths, max_tokens
from transformer.decoding.results import Alternative, Decoded, NoFiniteScore, Passage, Translation, loops, one_line
from transformer.engine.engine import Engine
from transformer.engine.request import Hypothesis
from transformer.errors import TransformerError
from transformer.formats.lines import check_text
from transformer.search.state import Sentence
from transformer.storage.folder import GenerationConfig
from transformer.streams import CHUNK_CHARACTERS, chunked_by_size
from transformer.terminal import note
from transformer.text.languages import join_sentences
from transformer.text.normalize import CorpusStatistics, has_words
from transformer.text.placeholders import loses_placeholder
from transformer.text.sentences import base_language, split_sentences, split_to_fit
from transformer.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from transformer.decoding.constraints import LinePlan

ROOM_AFTER_PREFIX = 8
LENGTHS = ("min_length", "max_length", "max_source_length")
SUMMARY_PREFIX = re.compile(r"summar|tl;?dr")
SUMMARY_ORDER = re.compile(r"\s*summari[sz]e\b", re.IGNORECASE)  # At the start of a line.


class Line(NamedTuple):
    # None for a blank line, and several for one that was split. A text is copied, and not decoded.
    parts: list[Sentence | str]
    flags: tuple[str, ...] = ()
    warning: str = ""  # Only a request's first is given.
    text: str = ""  # The user's own.
    given: tuple[str, ...] = ()  # Each part's text as the model was given it, without the prefix or a language tag.
    plan: "LinePlan | None" = None  # If it has spans to protect, or terms.

    @property
    def sentences(self) -> list[Sentence]:
        return [part for part in self.parts if isinstance(part, Sentence)]

    def passages(self, found: list[list[Hypothesis]]) -> list[Passage | str]:
        best = (hypotheses[0].ids for hypotheses in found)
        parts = zip(self.parts, self.given, strict=True)
        return [part if isinstance(part, str) else Passage(given, part.ids, next(best)) for part, given in parts]


class Pipeline:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        generation_config: GenerationConfig,
        normalize: Callable[[str], str],
        options: DecodeOptions,
    ) -> None:
        self._engine, self._tokenizer, self._generation_config, self.options = (
            engine,
            tokenizer,
            generation_config,
            options,
        )
        config = engine.model.model_def.config
        corpus_stats = generation_config.source_habits or CorpusStatistics()
        check_lengths(config, **{name: getattr(options, name) for name in LENGTHS})
        self._max_tokens = max_tokens(config)
        self._limit = options.max_source_length or generation_config.max_source_length
        task = options.prefix.lower()
        self._summarises = "translat" not in task and (
            generation_config.summarises or bool(SUMMARY_PREFIX.search(task))
        )
        self._has_warned = False
        self._language = base_language(options.language)
        self._normalize = normalize
        # Where a source without words may be a task of the model's, such as a sum, it is only flagged.
        self._translates = tokenizer.translates(options.prefix) and not self._summarises
        self._copies = self._translates and not corpus_stats.is_common(corpus_stats.wordless)
        prefix = tokenizer.encode_source([check_text(options.prefix, "--prefix")])[0]
        if options.prefix and len(prefix) + ROOM_AFTER_PREFIX > self._limit:
            raise TransformerError(f"--prefix leaves no room in the {self._limit} tokens that a source may have.")
        self._first = (tokenizer.needs_languages and tokenizer.target_start) or generation_config.forced_first
        if options.forced_start and not self._first:
            self._first = tokenizer.target_start  # Which the model can't now write for itself.
        if options.max_length and options.max_length <= len(self._first):
            raise TransformerError(f"--max-length {options.max_length} leaves no room after the model's first token.")
        (encoded,) = tokenizer.encode_target([check_text(options.forced_start, "--forced-start")])
        forced = encoded[len(tokenizer.target_start) : -1]
        if len(self._first) + len(forced) >= (options.max_length or self._max_tokens):
            raise TransformerError(f"--forced-start has {len(forced)} tokens, which leaves no room for more.")
        self._forced = tuple(forced)

    def source_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text whole, as the model is given it."""
        return self._encode([self._normalize(text) for text in texts])

    def target_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer.encode_target(texts)

    def prepare(
        self, texts: Sequence[str], first_number: int = 0, copying: bool = True, splitting: bool = False
    ) -> list[Line]:
        """Tokenise a window. `first_number` counts the lines before it."""
        normalized = [
            self._normalize(check_text(text, f"Line {number}")) for number, text in enumerate(texts, first_number + 1)
        ]
        lines, splitting = [], splitting or self.options.split_sentences
        for number, (text, source, ids) in enumerate(zip(texts, normalized, self._encode(normalized), strict=True)):
            tag, rest = self._tokenizer.split_language_tag(source)
            if not rest.replace("\ufeff", "").strip():
                lines.append(Line([]))
                continue
            flags = () if has_words(rest) else ("no_words",)
            if flags and copying and self._copies and not self._forced:
                lines.append(Line([(rest if tag else text).strip()], flags, text=text, given=(rest,)))
                continue
            too_long = len(ids) > self._limit
            if too_long and self._is_one_text(rest):
                lines.append(self._cut_short(ids, first_number + number, flags)._replace(text=text, given=(rest,)))
                continue
            pieces = self._split(tag, rest) if too_long or splitting else [(rest, ids)]
            parts = [
                piece
                if copying and self._copies and not has_words(piece) and not (index == 0 and self._forced)
                else self._sentence(piece_ids, first_number + number, index)
                for index, (piece, piece_ids) in enumerate(pieces)
            ]
            lines.append(
                Line(parts, ("split",) * too_long + flags, text=text, given=tuple(piece for piece, _ in pieces))
            )
        return lines

    def translate(self, lines: Sequence[Line]) -> Iterator[Translation]:
        """In order, each as soon as it and those before it are done."""
        with contextlib.closing(self._decoded(lines)) as decoded:
            if self.options.details:
                from transformer.decoding.details import with_details  # Its patterns would slow every start.

                yield from with_details(decoded, self._engine.model, self._tokenizer, self._translates)
            else:
                yield from (each.translation for each in decoded)

    def _decoded(self, lines: Sequence[Line]) -> Generator[Decoded, None, None]:
        with contextlib.closing(self._searched(lines)) as results:
            for line in lines:
                if line.warning and not self._has_warned:
                    self._has_warned = True
                    note(line.warning)
                found = list(itertools.islice(results, len(line.sentences)))
                translation = self.assemble(line, found)
                yield Decoded(line.text, line.passages(found), translation)

    def _searched(self, lines: Sequence[Line]) -> Generator[list[Hypothesis], None, None]:
        return self.search([sentence for line in lines for sentence in line.sentences])

    def search(self, sentences: Sequence[Sentence]) -> Generator[list[Hypothesis], None, None]:
        return self._engine.generate(sentences, self.options)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A tokenizer holds about a hundred bytes for each character of a batch.
        chunks = chunked_by_size((self.options.prefix + text for text in texts), len, CHUNK_CHARACTERS)
        return [ids for chunk in chunks for ids in self._tokenizer.encode_source(chunk)]

    def _is_one_text(self, text: str) -> bool:
        """The summaries of a text's sentences, end to end, are no summary of it."""
        summarises = self._summarises or (not self._translates and SUMMARY_ORDER.match(text) is not None)
        return summarises and not self.options.split_sentences

    def _cut_short(self, ids: list[int], line_number: int, flags: tuple[str, ...]) -> Line:
        warning = (
            f"Warning: line {line_number + 1:,} has {len(ids):,} tokens, and only the first {self._limit:,} are "
            "summarised. Every such line gets the flag too_long."
        )
        return Line([self._sentence(ids[: self._limit - 1] + ids[-1:], line_number, 0)], ("too_long", *flags), warning)

    def _split(self, tag: str, text: str) -> list[tuple[str, list[int]]]:
        def fits(piece: str) -> bool:
            return len(self._encode([tag + piece])[0]) <= self._limit

        pieces = [piece for sentence in split_sentences(text, self._language) for piece in split_to_fit(sentence, fits)]
        return list(zip(pieces, self._encode([tag + piece for piece in pieces]), strict=True))

    def _sentence(self, ids: list[int], line_number: int, part: int) -> Sentence:
        options, generation_config = self.options, self._generation_config
        forced = self._forced if part == 0 else ()
        begun = self._first + forced
        natural = min(2 * len(ids) + generation_config.length_margin, generation_config.max_output_length) + len(forced)
        max_new_tokens = options.max_length or min(
            max(natural, options.min_length + 1, len(begun) + 1), self._max_tokens
        )
        sentence = Sentence(ids, max_new_tokens, begun, free=len(self._first))
        if not options.sample:
            return sentence
        digest = hashlib.sha256(f"{options.seed} {line_number} {part}".encode()).digest()
        return sentence._replace(seed=struct.unpack_from("<II", digest))

    def assemble(self, line: Line, found: list[list[Hypothesis]]) -> Translation:
        """`found` has the hypotheses for each of the line's sentences."""
        if not line.parts and line.plan is None:
            return Translation()
        if not all(hypotheses and math.isfinite(hypotheses[0].log_prob) for hypotheses in found):
            raise NoFiniteScore("No output has a finite score: the weights are broken, or the rules ban all.")
        # The nth best of a split line joins the nth best of each of its sentences.
        alternatives = [self._joined(line, nth) for nth in (zip(*found, strict=False) if found else [()])]
        sources = [sentence.ids for sentence in line.sentences]
        outputs = [hypotheses[0].ids for hypotheses in found]
        best = alternatives[0]
        flags = {
            "truncated": any(ids[-1] != self._engine.special.end for ids in outputs),
            "repetition": any(loops(out) and not loops(ids) for ids, out in zip(sources, outputs, strict=True)),
            "unknown_tokens": any(self._tokenizer.unknown_id in ids for ids in sources + outputs),
            "lost_span": self._translates and not self.options.protect and loses_placeholder(line.text, best.text),
        }
        return Translation(
            best.text,
            best.score,
            input_tokens=sum(map(len, sources)),
            output_tokens=best.output_tokens,
            flags=[*line.flags, *(name for name, raised in flags.items() if raised)],
            n_best=alternatives if self.options.n_best > 1 else [],
        )

    def _joined(self, line: Line, chosen: Sequence[Hypothesis]) -> Alternative:
        return Alternative(
            one_line(self._text(line, self._texts(line, chosen))),
            score=math.fsum(hypothesis.log_prob for hypothesis in chosen),
            ranking_score=math.fsum(hypothesis.rank for hypothesis in chosen),
            output_tokens=sum(len(hypothesis.ids) for hypothesis in chosen),
        )

    def _texts(self, line: Line, chosen: Sequence[Hypothesis]) -> list[str]:
        """For each of the line's parts."""
        decoded = (self._tokenizer.decode(hypothesis.ids) for hypothesis in chosen)
        return [part if isinstance(part, str) else next(decoded) for part in line.parts]

    def _text(self, line: Line, texts: list[str]) -> str:
        return texts[0] if len(texts) == 1 else join_sentences(texts)
