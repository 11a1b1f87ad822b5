"""The rules that ban, force or penalise tokens. They are lists of tokens, so that they need no row of logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer.kernels.logits import NO_TOKEN, Columns, Prediction, TokenLists, logits_of, with_logits
from transformer.search.state import SearchConfig, Slots, SlotSettings

MAX_LEADING_BLANKS = 3


class LogitsProcessors(NamedTuple):
    """For each row's next token. Where one is forced, no other rule applies."""

    forced: Int[Array, "rows 1"]
    banned: TokenLists
    penalised: TokenLists | None
    penalty: Float[Array, "rows 1"]
    # For a search that renormalises: a token that can't be chosen, but whose probability isn't shared out.
    withheld: Int[Array, "rows 1"] | None


class Choices(NamedTuple):
    """Each beam's best tokens under the rules, best first."""

    tokens: Int[Array, "slots beams count"]
    log_probs: Float[Array, "slots beams count"]  # By the model.
    scores: Float[Array, "slots beams count"]  # The same, after the rules.


def next_token_processors(search: SearchConfig, settings: SlotSettings, slots: Slots) -> LogitsProcessors:
    forced = jnp.take_along_axis(settings.forced, slots.position[:, None], axis=1, mode="clip")

    def by_row(tokens: Int[Array, "slots beams listed"]) -> TokenLists:
        return jnp.where(forced[..., None] == NO_TOKEN, tokens, NO_TOKEN).reshape(-1, tokens.shape[-1])

    banned = _fixed_bans(search, settings, slots)
    if search.bans_repeats:
        repeats = jnp.where(_completes_repeat(settings.no_repeat_ngram, slots), slots.live.tokens, NO_TOKEN)
        banned = jnp.concatenate([banned, repeats], axis=-1)
    # transformers has no rule that an output must hold text, so ours must leave the other tokens' scores alone.
    withheld = jnp.where(_needs_text(search, slots), search.special.end, NO_TOKEN)[..., None]
    return LogitsProcessors(
        jnp.repeat(forced, search.beam, axis=0),
        by_row(banned),
        by_row(_penalised_tokens(search, slots)) if search.penalises_repeats else None,
        jnp.repeat(settings.repetition_penalty[:, None], search.beam, axis=0),
        by_row(withheld) if search.renormalises else None,
    )


def best_choices(search: SearchConfig, rules: LogitsProcessors, prediction: Prediction, count: int) -> Choices:
    return _best(search, _candidates(search, rules, prediction, count), count)


def best_and_wanted(
    search: SearchConfig,
    rules: LogitsProcessors,
    prediction: Prediction,
    count: int,
    wanted: Int[Array, "slots beams listed"],
) -> tuple[Choices, Choices]:
    """The best choices, and the wanted tokens as choices. One that is listed again has a score of -inf there."""
    listed = wanted.reshape(-1, wanted.shape[-1])
    again = jnp.tril(listed[..., None] == listed[:, None], -1).any(axis=-1)
    listed = jnp.where(again, NO_TOKEN, listed)
    found = _candidates(search, rules, prediction, count, listed)
    is_it = (listed[..., None] == found.tokens[:, None]) & (listed[..., None] != NO_TOKEN)
    log_probs, scores = (jnp.where(is_it, each[:, None], -jnp.inf).max(axis=-1) for each in found[1:])
    own = Choices(*(each.reshape(wanted.shape) for each in (jnp.maximum(listed, 0), log_probs, scores)))
    return _best(search, found, count), own


def _candidates(
    search: SearchConfig, rules: LogitsProcessors, prediction: Prediction, count: int, wanted: TokenLists | None = None
) -> Choices:
    """For each row, in no order: its best tokens, and those that the rules name or that are wanted."""
    named = jnp.hstack([each for each in (rules.penalised, rules.withheld, rules.forced) if each is not None])
    if wanted is not None:
        is_named = (wanted[..., None] == named[:, None]).any(axis=-1)
        named = jnp.hstack([named, jnp.where(is_named, NO_TOKEN, wanted)])
    tokens, logits, log_normalizer, unnamed = prediction.candidates(count, rules.banned, named, search.renormalises)
    first_named = tokens.shape[1] - named.shape[1]
    log_probs = scores = logits - log_normalizer[:, None]
    if rules.penalised is not None:
        # As in transformers, beam search penalises log-probabilities and greedy decoding penalises logits.
        zero = log_normalizer[:, None] if search.beam > 1 else 0
        lowered = _penalised(logits - zero, rules.penalty) + zero - log_normalizer[:, None]
        places = np.arange(tokens.shape[1]) - first_named
        scores = jnp.where((places >= 0) & (places < rules.penalised.shape[1]), lowered, scores)
    scores = jnp.where((rules.forced == NO_TOKEN) | (tokens == rules.forced), scores, -jnp.inf)
    if unnamed is not None:
        scores = _renormalised(rules, tokens, scores, first_named, unnamed - log_normalizer)
    return Choices(tokens, log_probs, scores)


def _best(search: SearchConfig, candidates: Choices, count: int) -> Choices:
    tokens, log_probs, scores = candidates
    scores, best = jax.lax.top_k(scores, min(count, scores.shape[1]))
    # A place with no token can be among the best only with a score of -inf, but is still read as an id.
    tokens = jnp.maximum(jnp.take_along_axis(tokens, best, axis=1), 0)
    log_probs = jnp.where(jnp.isneginf(scores), -jnp.inf, jnp.take_along_axis(log_probs, best, axis=1))
    return Choices(*(each.reshape(-1, search.beam, each.shape[1]) for each in (tokens, log_probs, scores)))


def with_free_start(settings: SlotSettings, slots: Slots, choices: Choices) -> Choices:
    """The tokens with which the model itself must begin add nothing to a score, though they count in its length."""
    is_free = (slots.position < settings.free)[:, None, None] & ~jnp.isneginf(choices.scores)
    return choices._replace(scores=jnp.where(is_free, 0, choices.scores))


def with_forced_end(search: SearchConfig, settings: SlotSettings, slots: Slots, choices: Choices) -> Choices:
    """In the last place under the cap, each beam has one choice: to end, at no cost to its score.

    A beam that wouldn't have ended there gets NO_TOKEN, so that its output is still known to be cut short.
    """
    if not search.special.forces_end:
        return choices
    # An output with room for one token keeps it, since it must hold text.
    is_last = ((slots.position == settings.cap - 1) & (slots.position > settings.free))[:, None, None]
    ends_anyway = choices.tokens == search.special.end
    forced = Choices(
        jnp.where(ends_anyway, choices.tokens, NO_TOKEN),
        jnp.where(ends_anyway, choices.log_probs, 0),
        jnp.where(np.arange(choices.tokens.shape[-1]) == 0, 0, -jnp.inf),
    )
    return jax.tree.map(lambda last, other: jnp.where(is_last, last, other), forced, choices)


def processed_logits(rules: LogitsProcessors, logits: Columns) -> Columns:
    """The same rules on whole rows, for sampling. A forced token is left to the caller."""
    if rules.penalised is not None:
        logits = with_logits(logits, rules.penalised, _penalised(logits_of(logits, rules.penalised), rules.penalty))
    return with_logits(logits, rules.banned, -jnp.inf)


def _penalised(values: Array, penalty: Array) -> Array:
    return jnp.where(values < 0, values * penalty, values / penalty)


def _renormalised(
    rules: LogitsProcessors, tokens: TokenLists, scores: Array, first_named: int, unnamed: Float[Array, " rows"]
) -> Array:
    """The scores as log-probabilities among what the rules leave. `unnamed` is that of all the unnamed tokens."""
    unnamed = jnp.where(rules.forced == NO_TOKEN, unnamed[:, None], -jnp.inf)
    total = jax.nn.logsumexp(jnp.hstack([unnamed, scores[:, first_named:]]), axis=1, keepdims=True)
    return jnp.where(jnp.isneginf(scores) | (tokens == rules.withheld), -jnp.inf, scores - total)


def _needs_text(search: SearchConfig, slots: Slots) -> Bool[Array, "slots beams"]:
    return ~slots.live.has_text & bool(search.special.blank)


def _penalised_tokens(search: SearchConfig, slots: Slots) -> Int[Array, "slots beams listed"]:
    """transformers counts the start token as written, which matters where it is also the end token, as in BART."""
    special, written = search.special, slots.live.distinct
    assert written is not None
    if special.start != special.end:
        return written
    # Not while it is withheld, since no token may be named twice.
    start = jnp.where(_needs_text(search, slots) & search.renormalises, NO_TOKEN, special.start)
    return jnp.concatenate([written, start[..., None]], axis=-1)


def _fixed_bans(search: SearchConfig, settings: SlotSettings, slots: Slots) -> Int[Array, "slots beams listed"]:
    special, position = search.special, slots.position[:, None]
    needs_text, last_chance = _needs_text(search, slots), settings.cap[:, None] - 1 - special.forces_end
    must_write = needs_text & ((position >= settings.free[:, None] + MAX_LEADING_BLANKS) | (position >= last_chance))
    groups = (
        ((special.end,), (needs_text & (not search.renormalises)) | (position < settings.min_length[:, None])),
        (special.blank, must_write),
        (special.banned, jnp.ones_like(needs_text)),
    )
    lists = [jnp.where(when[..., None], np.array(ids, np.int32), NO_TOKEN) for ids, when in groups if ids]
    return jnp.concatenate(lists, axis=-1)


def _completes_repeat(sizes: Int[Array, " slots"], slots: Slots) -> Bool[Array, "slots beams length"]:
    """Which written tokens came after the same `size - 1` tokens that the hypothesis now ends with."""
    tokens, position, size = slots.live.tokens, slots.position[:, None, None], sizes[:, None, None]
    places = jnp.arange(tokens.shape[-1])

    def match_one_more(back: Array, matches: Array) -> Array:
        latest = jnp.take_along_axis(tokens, jnp.maximum(position - back, 0), axis=-1)
        return matches & ((jnp.roll(tokens, back, axis=-1) == latest) | (back >= size))

    written = jnp.broadcast_to((places >= size - 1) & (places < position), tokens.shape)
    return jax.lax.fori_loop(1, jnp.where(slots.running, sizes, 0).max(), match_one_more, written)
