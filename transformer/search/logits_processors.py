"""Logits processors, which ban, force or penalise tokens.

They are lists of tokens, not functions of the logits, so greedy and beam search never need a whole row of logits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.logits import NO_TOKEN, Columns, Prediction, TokenLists, logits_of, with_logits
from transformer.search.state import SearchConfig, Slots, SlotSettings

MAX_LEADING_BLANKS = 3  # After this many tokens without text, blank tokens are banned.


class LogitsProcessors(NamedTuple):
    """The processors for each row's next token. Where a token is forced, the others don't apply."""

    forced: Int[Array, "rows 1"]
    banned: TokenLists
    penalized: TokenLists | None
    penalty: Float[Array, "rows 1"]
    # For a search that renormalises: a token that can't be chosen, but whose probability isn't redistributed.
    withheld: Int[Array, "rows 1"] | None


class Choices(NamedTuple):
    """Each beam's best tokens after the processors, best first."""

    tokens: Int[Array, "slots beams count"]
    log_probs: Float[Array, "slots beams count"]  # According to the model.
    scores: Float[Array, "slots beams count"]  # The same, after the processors.


def next_token_processors(search: SearchConfig, settings: SlotSettings, slots: Slots) -> LogitsProcessors:
    forced = jnp.take_along_axis(settings.forced, slots.position[:, None], axis=1, mode="fill", fill_value=NO_TOKEN)

    def by_row(tokens: Int[Array, "slots beams listed"]) -> TokenLists:
        return jnp.where(forced[..., None] == NO_TOKEN, tokens, NO_TOKEN).reshape(-1, tokens.shape[-1])

    banned = _fixed_bans(search, settings, slots)
    if search.has_no_repeat_ngram:
        repeats = jnp.where(_completes_repeat(settings.no_repeat_ngram, slots), slots.live.tokens, NO_TOKEN)
        banned = jnp.concatenate([banned, repeats], axis=-1)
    # transformers allows an empty output. To match its scores, forbidding one must not change the other tokens'.
    withheld = jnp.where(_needs_text(search, slots), search.special.end, NO_TOKEN)[..., None]
    return LogitsProcessors(
        jnp.repeat(forced, search.beam, axis=0),
        by_row(banned),
        by_row(_penalized_tokens(search, slots)) if search.has_repetition_penalty else None,
        jnp.repeat(settings.repetition_penalty[:, None], search.beam, axis=0),
        by_row(withheld) if search.renormalises else None,
    )


def best_choices(search: SearchConfig, processors: LogitsProcessors, prediction: Prediction, count: int) -> Choices:
    return _top_choices(search, _candidates(search, processors, prediction, count), count)


def best_and_advancing(
    search: SearchConfig,
    processors: LogitsProcessors,
    prediction: Prediction,
    count: int,
    advancing: Int[Array, "slots beams listed"],
) -> tuple[Choices, Choices]:
    """Return the best choices, and the `advancing` tokens as choices. A duplicate among those scores -inf."""
    listed = advancing.reshape(-1, advancing.shape[-1])
    is_repeat = jnp.tril(listed[..., None] == listed[:, None], -1).any(axis=-1)
    listed = jnp.where(is_repeat, NO_TOKEN, listed)
    found = _candidates(search, processors, prediction, count, listed)
    matches = (listed[..., None] == found.tokens[:, None]) & (listed[..., None] != NO_TOKEN)
    log_probs, scores = (jnp.where(matches, each[:, None], -jnp.inf).max(axis=-1) for each in found[1:])
    choices = Choices(*(each.reshape(advancing.shape) for each in (jnp.maximum(listed, 0), log_probs, scores)))
    return _top_choices(search, found, count), choices


def _candidates(
    search: SearchConfig,
    processors: LogitsProcessors,
    prediction: Prediction,
    count: int,
    advancing: TokenLists | None = None,
) -> Choices:
    """Return each row's best tokens, the processors' tokens and the `advancing` ones, in no order."""
    lists = processors.penalized, processors.withheld, processors.forced
    requested = jnp.hstack([each for each in lists if each is not None])
    if advancing is not None:
        is_requested = (advancing[..., None] == requested[:, None]).any(axis=-1)
        requested = jnp.hstack([requested, jnp.where(is_requested, NO_TOKEN, advancing)])
    tokens, logits, log_normalizer, rest = prediction.candidates(
        count, processors.banned, requested, search.renormalises
    )
    first_requested = tokens.shape[1] - requested.shape[1]
    log_probs = scores = logits - log_normalizer[:, None]
    if processors.penalized is not None:
        # As in transformers, beam search penalises log-probabilities and greedy decoding penalises logits.
        offset = log_normalizer[:, None] if search.beam > 1 else 0
        penalized_scores = _apply_penalty(logits - offset, processors.penalty) + offset - log_normalizer[:, None]
        indices = np.arange(tokens.shape[1]) - first_requested
        scores = jnp.where((indices >= 0) & (indices < processors.penalized.shape[1]), penalized_scores, scores)
    scores = jnp.where((processors.forced == NO_TOKEN) | (tokens == processors.forced), scores, -jnp.inf)
    if rest is not None:
        scores = _renormalize(processors, tokens, scores, first_requested, rest - log_normalizer)
    return Choices(tokens, log_probs, scores)


def _top_choices(search: SearchConfig, candidates: Choices, count: int) -> Choices:
    tokens, log_probs, scores = candidates
    scores, best = jax.lax.top_k(scores, min(count, scores.shape[1]))
    # NO_TOKEN can be among the best only with a score of -inf, but it is still used as an index.
    tokens = jnp.maximum(jnp.take_along_axis(tokens, best, axis=1), 0)
    log_probs = jnp.where(jnp.isneginf(scores), -jnp.inf, jnp.take_along_axis(log_probs, best, axis=1))
    return Choices(*(each.reshape(-1, search.beam, each.shape[1]) for each in (tokens, log_probs, scores)))


def zero_free_scores(settings: SlotSettings, slots: Slots, choices: Choices) -> Choices:
    """Give a score of 0 to the forced tokens that the model itself needs. They still count in the length."""
    is_free = (slots.position < settings.free)[:, None, None] & ~jnp.isneginf(choices.scores)
    return choices._replace(scores=jnp.where(is_free, 0, choices.scores))


def force_end(search: SearchConfig, settings: SlotSettings, slots: Slots, choices: Choices) -> Choices:
    """At the last position before the cap, leave each beam one choice: to end, at no cost to its score.

    A beam that wouldn't have ended there gets NO_TOKEN, so that its output is still known to be truncated.
    """
    if not search.special.forces_end:
        return choices
    # An output with room for one token keeps it, since it must hold text.
    is_last = ((slots.position == settings.max_new_tokens - 1) & (slots.position > settings.free))[:, None, None]
    ends_anyway = choices.tokens == search.special.end
    forced = Choices(
        jnp.where(ends_anyway, choices.tokens, NO_TOKEN),
        jnp.where(ends_anyway, choices.log_probs, 0),
        jnp.where(np.arange(choices.tokens.shape[-1]) == 0, 0, -jnp.inf),
    )
    return jax.tree.map(lambda last, other: jnp.where(is_last, last, other), forced, choices)


def processed_logits(processors: LogitsProcessors, logits: Columns) -> Columns:
    """Apply the processors to whole rows of logits, for sampling. The caller handles a forced token."""
    if processors.penalized is not None:
        penalized_logits = _apply_penalty(logits_of(logits, processors.penalized), processors.penalty)
        logits = with_logits(logits, processors.penalized, penalized_logits)
    return with_logits(logits, processors.banned, -jnp.inf)


def _apply_penalty(values: Array, penalty: Array) -> Array:
    return jnp.where(values < 0, values * penalty, values / penalty)


def _renormalize(
    processors: LogitsProcessors, tokens: TokenLists, scores: Array, first_requested: int, rest: Float[Array, " rows"]
) -> Array:
    """Renormalise the scores over the allowed tokens. `rest` is the log-probability of the unrequested ones."""
    rest = jnp.where(processors.forced == NO_TOKEN, rest[:, None], -jnp.inf)
    total = jax.nn.logsumexp(jnp.hstack([rest, scores[:, first_requested:]]), axis=1, keepdims=True)
    return jnp.where(jnp.isneginf(scores) | (tokens == processors.withheld), -jnp.inf, scores - total)


def _needs_text(search: SearchConfig, slots: Slots) -> Bool[Array, "slots beams"]:
    return ~slots.live.has_text & bool(search.special.blank)


def _penalized_tokens(search: SearchConfig, slots: Slots) -> Int[Array, "slots beams listed"]:
    """transformers counts the start token as written, which matters where it is also the end token, as in BART."""
    special, written = search.special, slots.live.distinct
    assert written is not None
    if special.start != special.end:
        return written
    # It is left out while it is withheld, since no token may be requested twice.
    start = jnp.where(_needs_text(search, slots) & search.renormalises, NO_TOKEN, special.start)
    return jnp.concatenate([written, start[..., None]], axis=-1)


def _fixed_bans(search: SearchConfig, settings: SlotSettings, slots: Slots) -> Int[Array, "slots beams listed"]:
    special, position = search.special, slots.position[:, None]
    needs_text, last_chance = _needs_text(search, slots), settings.max_new_tokens[:, None] - 1 - special.forces_end
    must_write = needs_text & ((position >= settings.free[:, None] + MAX_LEADING_BLANKS) | (position >= last_chance))
    groups = (
        ((special.end,), (needs_text & (not search.renormalises)) | (position < settings.min_length[:, None])),
        (special.blank, must_write),
        (special.banned, jnp.ones_like(needs_text)),
    )
    lists = [jnp.where(when[..., None], np.array(ids, np.int32), NO_TOKEN) for ids, when in groups if ids]
    return jnp.concatenate(lists, axis=-1)


def _completes_repeat(sizes: Int[Array, " slots"], slots: Slots) -> Bool[Array, "slots beams length"]:
    """Mark the written tokens that followed the same `size - 1` tokens that the hypothesis now ends with."""
    tokens, position, size = slots.live.tokens, slots.position[:, None, None], sizes[:, None, None]
    indices = jnp.arange(tokens.shape[-1])

    def match_one_more(back: Array, matches: Array) -> Array:
        latest = jnp.take_along_axis(tokens, jnp.maximum(position - back, 0), axis=-1)
        return matches & ((jnp.roll(tokens, back, axis=-1) == latest) | (back >= size))

    written = jnp.broadcast_to((indices >= size - 1) & (indices < position), tokens.shape)
    return jax.lax.fori_loop(1, jnp.where(slots.running, sizes, 0).max(), match_one_more, written)
