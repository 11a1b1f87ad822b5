"""Scoring, `encode`, sampling, n-best and glossaries beside CTranslate2, from text to results.

python benchmarks/features.py --data data/newstest2014

Each peer is timed at its best batch size and division of the cores. The last column is the distance of its numbers from
ours in float32: the mean difference of a pair's score, or the relative difference of the encoder's output. For a
search, it is the relative difference in the number of output tokens. The peer has no glossaries, and decodes without.
"""

import contextlib
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import tyro
from decoders import output_cap
from harness import CORES, in_turn, ratios, shown, spread, timed, write_results
from subject import T5_SMALL, Subject
from workers import Worker, in_own_process

import transformer

BATCH_TOKENS = (256, 1024, 4096)
TUNING_STRIDE = 3  # A peer's settings are tried on every third line.
OURS = "ours auto"

Pairs = list[tuple[str, str]]
Feature = Literal["score", "encode", "sample", "top_k", "top_p", "n_best", "glossary"]
GLOSSARY = {"people": "Menschen", "government": "Regierung", "police": "Polizei", "company": "Firma", "city": "Stadt"}
# Each search, as we and as CTranslate2 spell it.
SEARCHES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "sample": ({"temperature": 0.7}, {"sampling_temperature": 0.7, "sampling_topk": 0}),
    "top_k": ({"top_k": 10}, {"sampling_topk": 10}),
    "top_p": ({"top_p": 0.9}, {"sampling_topp": 0.9, "sampling_topk": 0}),
    "n_best": ({"beam": 4, "n_best": 4}, {"beam_size": 4, "num_hypotheses": 4}),
    "glossary": ({"beam": 4, "glossary": GLOSSARY}, {"beam_size": 4}),
}


@dataclass(frozen=True)
class Flags:
    data: Path
    """A folder with test.SOURCE and test.TARGET."""
    model: str = T5_SMALL
    """A T5 on the hub, or the folder of one of our runs. CTranslate2 gets the encoder alone only from the hub."""
    languages: tuple[str, str] = ("en", "de")
    only: tuple[Feature, ...] = get_args(Feature)
    lines: int = 200
    rounds: int = 3
    output: Path | None = None
    """A JSON file for the results."""


class Toolkit:
    """It has the methods score, encode and search, which take the pairs and a batch size in tokens."""

    def __init__(self, subject: Subject) -> None:
        transformer.tune_process()
        self.prefix = subject.prefix

    def time(self, feature: Feature, pairs: Pairs, batch: int | None) -> tuple[float, Any]:
        work = partial(self.search, feature) if feature in SEARCHES else getattr(self, feature)
        return timed(lambda: work(pairs, batch))


class Ours(Toolkit):
    def __init__(self, subject: Subject, precision: str) -> None:
        super().__init__(subject)
        self.model = transformer.load(subject.model, precision=precision)

    def score(self, pairs: Pairs, _: None) -> list[float]:
        return self.model.score(*zip(*pairs, strict=True), prefix=self.prefix)

    def encode(self, pairs: Pairs, _: None) -> list[np.ndarray]:
        return self.model.encode([source for source, _ in pairs], prefix=self.prefix)

    def search(self, feature: Feature, pairs: Pairs, _: None) -> int:
        found = self.model.translate_detailed(
            [source for source, _ in pairs], prefix=self.prefix, **SEARCHES[feature][0]
        )
        return sum(each.output_tokens for each in found)


class CTranslate2(Toolkit):
    def __init__(self, subject: Subject, feature: Feature, folder: Path, precision: str, replicas: int) -> None:
        super().__init__(subject)
        from ctranslate2 import Encoder, Translator
        from tokenizers import Tokenizer

        self.tokenizer, self.replicas = Tokenizer.from_file(str(folder / "tokenizer.json")), replicas
        threads = {"inter_threads": replicas, "intra_threads": CORES // replicas}
        self.model = (Encoder if feature == "encode" else Translator)(str(folder), compute_type=precision, **threads)

    def score(self, pairs: Pairs, batch: int) -> list[float]:
        sources = [each.tokens for each in self._sources(pairs)]
        # It adds the target's end-of-sentence itself.
        targets = self.tokenizer.encode_batch([target for _, target in pairs], add_special_tokens=False)
        found = self.model.score_batch(
            sources, [each.tokens for each in targets], max_batch_size=batch, batch_type="tokens", max_input_length=0
        )
        return [sum(each.log_probs) for each in found]

    def encode(self, pairs: Pairs, batch: int) -> list[np.ndarray]:
        """Its encoder takes one batch at a time, so the lines are sorted and batched here."""
        sources, batches = [each.ids for each in self._sources(pairs)], [[]]
        for index in sorted(range(len(sources)), key=lambda index: len(sources[index])):
            if batches[-1] and (len(batches[-1]) + 1) * len(sources[index]) > batch:
                batches.append([])
            batches[-1].append(index)

        def encode_batch(indices: list[int]) -> list[tuple[int, np.ndarray]]:
            states = np.array(self.model.forward_batch([sources[index] for index in indices]).last_hidden_state)
            return [(index, row[: len(sources[index])]) for index, row in zip(indices, states, strict=True)]

        with ThreadPoolExecutor(self.replicas) as pool:
            found = dict(itertools.chain.from_iterable(pool.map(encode_batch, batches)))
        return [found[index] for index in range(len(sources))]

    def search(self, feature: Feature, pairs: Pairs, batch: int) -> int:
        sources = [each.tokens for each in self._sources(pairs)]
        settings = {"beam_size": 1, "max_decoding_length": output_cap(max(map(len, sources)))} | SEARCHES[feature][1]
        found = self.model.translate_batch(sources, max_batch_size=batch, batch_type="tokens", **settings)
        self.tokenizer.decode_batch(
            [list(map(self.tokenizer.token_to_id, one)) for each in found for one in each.hypotheses]
        )
        return sum(len(each.hypotheses[0]) + 1 for each in found)

    def _sources(self, pairs: Pairs) -> list[Any]:
        return self.tokenizer.encode_batch([self.prefix + source for source, _ in pairs])


def convert_encoder(subject: Subject, folder: Path) -> dict[str, Any]:
    """CTranslate2 has no call for a translator's encoder, but it can run that half as a model of its own."""
    from ctranslate2.converters import TransformersConverter
    from ctranslate2.specs import TransformerEncoderModelSpec
    from transformers import AutoTokenizer

    class EncoderConverter(TransformersConverter):
        def _load(self) -> Any:
            whole = super()._load()
            encoder = TransformerEncoderModelSpec(whole.encoder)
            encoder.register_vocabulary(whole._vocabularies["source"][0])  # noqa: SLF001
            encoder.config.layer_norm_epsilon = whole.config.layer_norm_epsilon
            return encoder

    EncoderConverter(subject.model).convert(str(folder))
    AutoTokenizer.from_pretrained(subject.model).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return {}


def best_peer(workers: dict[int, Worker], feature: Feature, sample: Pairs) -> tuple[int, int]:
    """The fastest number of replicas, and batch size."""
    for worker in workers.values():
        worker.call("time", feature, sample[: 2 * CORES], 1)
    settings = itertools.product(workers, BATCH_TOKENS)
    return min(settings, key=lambda setting: workers[setting[0]].call("time", feature, sample, setting[1])[0])


def distance(feature: Feature, found: Any, expected: Any) -> float:
    if feature in SEARCHES:
        return abs(found / expected - 1)
    if feature == "score":
        return float(np.abs(np.subtract(found, expected)).mean())
    found, expected = np.concatenate(found), np.concatenate(expected)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def compare(subject: Subject, feature: Feature, pairs: Pairs, rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        passes = {}
        for precision in ("auto",) if feature in SEARCHES else ("auto", "int8"):
            worker = stack.enter_context(Worker("features.Ours", subject, precision))
            passes[f"ours {precision}"] = partial(worker.call, "time", feature, pairs, None)
            passes[f"ours {precision}"]()  # This compiles.
        if feature != "encode" or not subject.is_run:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
            converter = "features.convert_encoder" if feature == "encode" else "decoders.convert_for_ctranslate2"
            in_own_process(converter, subject, folder)
            for precision in ("int8",) if feature in SEARCHES else ("int8", "float32"):
                start = partial(Worker, "features.CTranslate2", subject, feature, folder, precision)
                workers = {replicas: stack.enter_context(start(replicas)) for replicas in sorted({1, CORES})}
                replicas, batch = best_peer(workers, feature, pairs[::TUNING_STRIDE])
                name = f"ctranslate2 {precision}, {replicas} × {CORES // replicas} threads, {batch} tokens"
                passes[name] = partial(workers[replicas].call, "time", feature, pairs, batch)
        turns = in_turn(passes, rounds)

    speeds = {name: [len(pairs) / seconds for seconds, _ in each] for name, each in turns.items()}
    return {
        name: {
            "lines_per_second": spread(speeds[name]),
            "our_lead": ratios(speeds[OURS], speeds[name]),
            "distance": distance(feature, turns[name][0][1], turns[OURS][0][1]),
        }
        for name in turns
    }


def main(flags: Flags) -> None:
    subject = Subject(flags.model, flags.data, flags.languages)
    targets = replace(subject, languages=flags.languages[::-1]).sources(flags.lines)
    pairs, results = list(zip(subject.sources(flags.lines), targets, strict=True)), {}
    for feature in flags.only:
        results[feature] = compare(subject, feature, pairs, flags.rounds)
        print(f"{feature:50} {'lines/s':>22} {OURS + ' over it':>20} {'distance':>9}")
        for name, row in results[feature].items():
            speed, lead = shown(row["lines_per_second"], 1), shown(row["our_lead"], 2)
            print(f"{name:50} {speed:>22} {lead:>20} {row['distance']:9.2g}", flush=True)
    write_results(flags.output, {"model": flags.model, "lines": len(pairs)} | results)


if __name__ == "__main__":
    main(tyro.cli(Flags, description=__doc__))
