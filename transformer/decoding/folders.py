"""Decodes the files of a folder, alone or as one of several workers.

Three threads overlap. One reads and tokenises the next window, one decodes, and one stores the last window. A window
may hold many small files, or a part of a large one, so the devices never wait at the end of a file.
"""

import bisect
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from transformer.decoding.files import FileOptions, check_options, parse_shard, reading_options
from transformer.decoding.folder_input import Document, Share, SourceFile, find_sources, shares_of
from transformer.decoding.folder_output import SUCCESS, OutputFolder, Totals
from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.results import Translation
from transformer.decoding.resume import make_record, precision_to_load
from transformer.errors import TransformerError
from transformer.files import STDOUT
from transformer.formats.lines import canonical_encoding, display_name, is_stream
from transformer.formats.writers import is_compressed, output_suffix
from transformer.iterators import prefetched
from transformer.parallel import slurm
from transformer.terminal import excerpts, note, plural, progress

if TYPE_CHECKING:
    from transformer.decoding.pipeline import Line, Pipeline
    from transformer.decoding.translator import Translator

COMPRESSION_RATIO = 3  # This only moves the progress bar within a compressed file.
PROGRESS_LINES = 64


class FolderJob:
    """A decode of a folder. It can be sent to other processes, each of which then does a shard."""

    def __init__(
        self,
        files: FileOptions,
        encoding: str | None,
        options: dict[str, Any],
        precision: str,
        load: Callable[[str], "Translator"],
        stored_template: str | None = None,
    ) -> None:
        if is_stream(files.input):
            raise TransformerError("A folder can't be written from a stream. Give a file or a folder as --input.")
        if files.output == STDOUT:
            raise TransformerError("Several files or workers need a folder to write to. Name it with --output.")
        if files.ray and files.shard:
            raise TransformerError("--shard can't go with --ray, which divides the work by itself.")
        if files.ray:
            files = replace(files, input=_absolute(files.input), output=_absolute(files.output))
        self.files = replace(files, format=files.format or ("text" if files.keep_format is False else None))
        check_options(self.files, options)
        self.shard = slurm.task_shard(os.environ) if files.shard == "auto" else parse_shard(files.shard)
        if files.shard == "auto":
            os.environ.update(slurm.own_gpus(os.environ))
        self.encoding, self.options = canonical_encoding(encoding) or None, options
        self.reading = reading_options(files, options, stored_template)
        self._precision, self._load = precision, load
        self.sources = find_sources(self.files)
        self.output = OutputFolder(self.files.output)
        self.output.check_unused(self.sources)

    def decode(self) -> None:
        failed = self.decode_shard(*self.shard)
        self.conclude(failed, is_whole_job=self.shard[1] == 1)

    def decode_shard(self, index: int, count: int, shows_progress: bool = True) -> list[str]:
        """Do what is left of one shard. Returns the names of the files that failed."""
        model = self._load(precision_to_load(self._precision, self.output.read_settings()))
        settings = {name: getattr(self.files, name) for name in ("columns", "source_template", "format")}
        options = replace(model.pipeline(self.options).options, batch_size=None)  # A worker may need its own size.
        self.output.claim(make_record(settings | {"encoding": self.encoding}, model, options))
        model.device_model.free_stored_params()

        finished = self.output.finished(self.sources)
        if len(finished) < len(self.sources):
            self.output.mark_incomplete()
        own = shares_of(self.sources, index, count)
        shares = [share for share in own if share.file not in finished]
        if len(shares) < len(own):
            note(f"Skipping {plural(len(own) - len(shares), 'finished file')}.")
        worker = Worker(self, model)
        bar = progress("Decoding, in kB", int(sum(map(_kilobytes, shares))) + 1)
        with bar if shows_progress else contextlib.nullcontext(lambda *_: None) as show:
            worker.run(shares, show)
        if worker.lines:
            note(f"Decoded {worker.speed()} in {model.backend_description}.")
        return worker.failed

    def conclude(self, failed: Sequence[str], is_whole_job: bool) -> None:
        """Write _SUCCESS if every file is finished, whichever workers did them."""
        self.output.read_settings()
        finished, total = self.output.finished(self.sources), len(self.sources)
        if len(finished) == total:
            return note(f"{self.output.name} is complete: {self.output.mark_complete(finished)}")
        if failed or is_whole_job:
            names = list(dict.fromkeys(failed)) or [each.name for each in self.sources if each not in finished]
            raise TransformerError(
                f"{len(names):,} of {plural(total, 'file')} failed: {excerpts(names)}. "
                "Mend them or move them away, and run the same command again. Finished files are kept. "
                "A file that needs other flags must go to another --output."
            )
        note(f"This shard is done, and so are {len(finished):,} of {total:,} files. The last shard writes {SUCCESS}.")


@dataclass(eq=False)
class Reading:
    """A file that a worker has begun."""

    share: Share
    document: Document | None = None
    total: int = 0  # The number of its texts, once they have all been read.
    error: TransformerError | None = None
    kilobytes_left: float = 0  # Those of the share that the progress bar has not yet been given.


class Piece(NamedTuple):
    """Consecutive texts of one file. A file's last piece has none."""

    file: Reading
    first: int = 0
    texts: Sequence[str] = ()
    kilobytes: float = 0


@dataclass
class Window:
    pipeline: "Pipeline"
    pieces: list[Piece] = field(default_factory=list)
    lines: list[list["Line"]] = field(default_factory=list)  # The tokenised texts of each piece.
    size: int = 0


class Worker:
    def __init__(self, job: FolderJob, model: "Translator") -> None:
        self._job, self._model, self._output = job, model, job.output
        self._default = model.pipeline(job.options)
        self._pipelines = [(job.options, self._default)]
        self.failed: list[str] = []
        self.lines = self._tokens = 0
        self._kilobytes, self._started = 0.0, time.perf_counter()

    def speed(self) -> str:
        return f"{plural(self.lines, 'line')}, {self._tokens / (time.perf_counter() - self._started):,.0f} tokens/s"

    def run(self, shares: Sequence[Share], show: Callable[[int, str], None]) -> None:
        # Formats that need other options can't share a window, so the files of one format go together.
        ordered = sorted(shares, key=lambda share: output_suffix(share.file.name))
        stored: Future[None] | None = None
        with (
            ThreadPoolExecutor(1) as storing,
            contextlib.closing(prefetched(self._windows(ordered), _tokenize, ahead=1)) as windows,
        ):
            for window in windows:
                translations = self._translate(window, show)
                if stored:
                    stored.result()
                stored = storing.submit(self._store, window.pieces, translations)
            if stored:
                stored.result()

    def _windows(self, shares: Iterable[Share]) -> Iterator[Window]:
        window, size = Window(self._default), WINDOW_LINES * self._model.window_multiple
        for pipeline, piece in itertools.chain.from_iterable(map(self._pieces, shares)):
            if piece.texts and window.pieces and (pipeline is not window.pipeline or window.size >= size):
                yield window
                window = Window(pipeline)
            last = window.pieces[-1] if window.pieces else None
            if piece.texts and last and last.file is piece.file and last.first + len(last.texts) == piece.first:
                piece = Piece(last.file, last.first, [*last.texts, *piece.texts], last.kilobytes + piece.kilobytes)
                window.size -= len(window.pieces.pop().texts)
            window.pipeline = pipeline if piece.texts else window.pipeline
            window.pieces.append(piece)
            window.size += len(piece.texts)
        yield window

    def _pieces(self, share: Share) -> Iterator[tuple["Pipeline", Piece]]:
        """Read a file from its start, and yield this worker's blocks that no part holds yet."""
        job, file, pipeline = self._job, Reading(share, kilobytes_left=_kilobytes(share)), self._default
        name = share.file.name
        bytes_per_character = 1 / COMPRESSION_RATIO if is_compressed(name) or name.endswith(".parquet") else 1
        try:
            reading = replace(job.reading, task=self._default.options.task)
            file.document = Document(share.file, job.files, job.encoding, job.reading)
            if file.document.format and file.document.format.depends_on_task:
                file.document = Document(share.file, job.files, job.encoding, reading)
            pipeline = self._pipeline_for(file.document.options(job.options))
            if file.document.format:
                file.document.format.target_language = pipeline.options.target_language
            saved = _merged(self._output.parts(share.file))
            if saved:
                note(f"{display_name(name)}: resuming, with {plural(sum(map(len, saved)), 'line')} done.")
            for index, texts in enumerate(file.document.blocks()):
                first, file.total = file.total, file.total + len(texts)
                if share.has_block(index) and not _covers(saved, first, file.total) and not file.error:
                    kilobytes = min(sum(map(len, texts)) * bytes_per_character / 1000, file.kilobytes_left)
                    file.kilobytes_left -= kilobytes
                    yield pipeline, Piece(file, first, texts, kilobytes)
        except TransformerError as error:
            file.error = error
        yield pipeline, Piece(file, kilobytes=file.kilobytes_left)

    def _pipeline_for(self, options: dict[str, Any]) -> "Pipeline":
        if not any(known == options for known, _ in self._pipelines):
            pipeline = self._model.pipeline(options)
            self._pipelines.append((options, self._default if pipeline.options == self._default.options else pipeline))
        return next(pipeline for known, pipeline in self._pipelines if known == options)

    def _translate(self, window: Window, show: Callable[[int, str], None]) -> list[list[Translation]]:
        """Return each piece's translations. If the window fails, each piece is tried alone, to find the cause."""
        found: list[list[Translation]] = []
        with (
            contextlib.suppress(TransformerError),
            contextlib.closing(window.pipeline.translate(list(itertools.chain(*window.lines)))) as remaining,
        ):
            for piece, lines in zip(window.pieces, window.lines, strict=True):
                found.append(list(self._counted(itertools.islice(remaining, len(lines)), piece, show)))
        for piece, lines in list(zip(window.pieces, window.lines, strict=True))[len(found) :]:
            try:
                found.append(list(self._counted(window.pipeline.translate(lines), piece, show)))
            except TransformerError as error:
                piece.file.error = error
                found.append([])
        return found

    def _counted(
        self, translations: Iterable[Translation], piece: Piece, show: Callable[[int, str], None]
    ) -> Iterator[Translation]:
        for index, translation in enumerate(translations):
            self.lines, self._tokens = self.lines + 1, self._tokens + translation.output_tokens
            if self.lines % PROGRESS_LINES == 0:
                show(int(self._kilobytes + piece.kilobytes * index / len(piece.texts)), self.speed())
            yield translation
        self._kilobytes += piece.kilobytes

    def _store(self, pieces: list[Piece], translations: list[list[Translation]]) -> None:
        for file, group in itertools.groupby(zip(pieces, translations, strict=True), lambda each: each[0].file):
            own, source = list(group), file.share.file
            is_last, (_, whole) = not own[-1][0].texts, own[0]
            try:
                if is_last and not file.error and len(whole) == file.total:
                    self._finish(file, iter(whole))
                    continue
                for piece, part in own:
                    if part and not file.error:
                        self._output.save_part(source, piece.first, part)
                # The parts are listed after this worker's were saved, so the last worker of a file sees them all.
                if is_last and not file.error and _covers(_merged(parts := self._output.parts(source)), 0, file.total):
                    self._finish(file, self._output.read_parts(source, parts))
                    self._output.remove_parts(source)
            except TransformerError as error:
                file.error = error
            # Two workers may finish a file at once, and one then loses its parts to the other.
            if is_last and file.error and not self._output.is_finished(source):
                self._report(source, file.error)

    def _finish(self, file: Reading, translations: Iterator[Translation]) -> None:
        assert file.document
        with self._output.writer(file.share.file.name) as output:
            totals = Totals.of_file(file.document.write(translations, output))
        self._output.record_finished(file.share.file, totals)
        for line in file.document.notes:
            note(line)

    def _report(self, source: SourceFile, error: TransformerError) -> None:
        self.failed.append(source.name)
        name = display_name(source.path)
        note(f"error: {error}" if name in str(error) else f"error: {name}: {error}")


def _tokenize(window: Window) -> Window:
    for piece in window.pieces:
        try:
            window.lines.append(window.pipeline.prepare(piece.texts, piece.first) if piece.texts else [])
        except TransformerError as error:
            piece.file.error = error
            window.lines.append([])
    return window


def _merged(parts: Iterable[range]) -> list[range]:
    """Join the sorted parts that touch or overlap."""
    merged: list[range] = []
    for part in parts:
        if merged and part.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, part.stop))
        else:
            merged.append(part)
    return merged


def _covers(merged: Sequence[range], first: int, stop: int) -> bool:
    index = bisect.bisect(merged, first, key=lambda part: part.start)
    return index > 0 and stop <= merged[index - 1].stop


def _kilobytes(share: Share) -> float:
    return share.file.size * (share.stop - share.start) / 1000


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))
