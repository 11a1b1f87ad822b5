"""Many lines at once, side by side."""

from functools import partial
from typing import Any

from decoders import Pass
from harness import CORES, in_turn, ratios, shown, spread
from lineup import Lineup
from workers import Worker

FIRST_BATCH, LAST_USUAL_BATCH = 16, 64
SAMPLE_LINES = 128
MIN_SHARE_OF_TOKENS = 0.75
# Twice t5-small's weights: those that a source token passes through, and those that each beam's token does.
SOURCE_FLOPS, OUTPUT_FLOPS = 44.0e6, 76.9e6


def search_name(beam: int) -> str:
    return "greedy" if beam == 1 else f"beam {beam}"


def best_batch(peer: Worker, lines: list[str], beam: int) -> int:
    """Tries the usual sizes, and then larger or smaller ones while they gain.

    The sample is of lines of middling length. The peers sort a whole input, so their batches hold little padding.
    """
    speeds, batch = {}, FIRST_BATCH
    while True:
        speeds[batch] = peer.call("all_at_once", _middling(lines, batch), beam, batch).speed
        best, largest = max(speeds, key=speeds.__getitem__), max(speeds)
        if largest < len(lines) and (largest < LAST_USUAL_BATCH or best == largest):
            batch = 2 * largest
        elif best == min(speeds) > 1:
            batch = best // 2
        else:
            return best


def _middling(lines: list[str], batch: int) -> list[str]:
    count = min(max(SAMPLE_LINES, CORES * batch), len(lines))
    return sorted(lines, key=len)[(len(lines) - count) // 2 :][:count]


def best_batch_of_articles(peer: Worker, articles: list[str], beam: int) -> int:
    """Articles are few and slow. From the size that shares them out among the cores, it halves while that gains."""
    speeds, batch = {}, max(len(articles) // CORES, 1)
    while True:
        speeds[batch] = peer.call("all_at_once", articles[: CORES * batch], beam, batch).speed
        best = max(speeds, key=speeds.__getitem__)
        if batch == 1 or best != batch:
            return best
        batch //= 2


def best_variant(lineup: Lineup, peer: str, lines: list[str], beam: int, batch: int | None) -> tuple[str, int] | None:
    """Gives each of a peer's variants its best batch size, and then times them all on one sample.

    A variant that cuts its outputs short does other work, and is left out. OpenVINO has done so in beam search.
    """
    summarises, found = lineup.subject.summarises, {}
    sample = lines[: 4 * CORES] if summarises else _middling(lines, 2 * LAST_USUAL_BATCH)
    few = sample[: 2 * CORES]
    expected = lineup.ours("auto")["ours auto"].call("all_at_once", few, beam, None).tokens
    for name, start in lineup.optimum_variants(peer).items():
        with start() as variant:
            variant.call("warm_up", lines, beam)
            if (tokens := variant.call("all_at_once", few, beam, 2).tokens) < MIN_SHARE_OF_TOKENS * expected:
                print(f"{search_name(beam):7} {peer} is left out ({name}): {tokens} tokens, where ours has {expected}")
                continue
            size = batch or (best_batch_of_articles if summarises else best_batch)(variant, lines, beam)
            speed = found[name, size] = variant.call("all_at_once", sample, beam, size).speed
        print(f"{search_name(beam):7} {peer} on a sample: {speed:,.0f} tokens/s (batches of {size}, {name})")
    return max(found, key=found.__getitem__, default=None)


def compare_throughput(
    lineup: Lineup, transformers: bool, lines: list[str], beam: int, peer_batch: int | None, rounds: int
) -> dict[str, Any]:
    workers, rivals, through_optimum, variants, batches = {}, {}, {}, {}, {}
    for peer in lineup.optimum:
        if chosen := best_variant(lineup, peer, lines, beam, peer_batch):
            name = f"{peer} int8"
            variants[name], batches[name] = chosen
            through_optimum[name] = lineup.optimum_variant(peer, variants[name])
    for precision in lineup.precisions:
        ours, peers = lineup.ours(precision), lineup.ctranslate2(precision)
        peers |= lineup.transformers() if transformers else {}
        peers |= through_optimum if precision == "auto" else {}
        workers |= ours | peers
        rivals |= dict.fromkeys(ours, peers)
    choose_batch = best_batch_of_articles if lineup.subject.summarises else best_batch
    for name, worker in workers.items():
        worker.call("warm_up", lines, beam)
        if name not in batches:
            batches[name] = None if name in rivals else peer_batch or choose_batch(worker, lines, beam)
    passes: dict[str, list[Pass]] = in_turn(
        {name: partial(workers[name].call, "all_at_once", lines, beam, batches[name]) for name in workers}, rounds
    )
    speeds = {name: [each.speed for each in passes[name]] for name in workers}

    results: dict[str, Any] = {}
    for name, (first, *_) in passes.items():
        found = results[name] = {
            "tokens_per_second": spread(speeds[name]),
            "batch": batches[name],
            "output_tokens": first.tokens,
            "bleu": lineup.subject.bleu(first.texts),
        }
        setting = workers[name].call("description") if name in rivals else f"batches of {batches[name]}"
        setting = found["setting"] = f"{setting}, {variants[name]}" if name in variants else setting
        speed = shown(found["tokens_per_second"])
        bleu = "" if found["bleu"] is None else f", BLEU {found['bleu']:.2f}"
        print(f"{search_name(beam):7} {name:26} {speed:>22} tokens/s{bleu} ({setting})")
    for name, peers in rivals.items():
        against = results[name]["against"] = {}
        for peer in peers:
            same = sum(map(str.__eq__, passes[name][0].texts, passes[peer][0].texts))
            against[peer] = {"ratio": ratios(speeds[name], speeds[peer]), "same_lines": same}
            ratio = shown(against[peer]["ratio"], 2)
            print(f"{search_name(beam):7} {name}: {ratio} times {peer}; {same:,} of {len(lines):,} lines are the same")
    return results


def add_shares_of_peak(results: dict[str, Any], source_tokens: int, beam: int, peak: float) -> None:
    """For t5-small only."""
    for found in results.values():
        flops_per_token = SOURCE_FLOPS * source_tokens / found["output_tokens"] + OUTPUT_FLOPS * beam
        found["share_of_peak"] = found["tokens_per_second"]["median"] * flops_per_token / peak
