"""The options that choose a search and adjust its logits. They need no JAX, so that flags can be parsed without it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from transformer.settings import Natural, Positive, Seed

MAX_BEAM = 64
MAX_LENGTH = 2048
Beam = Annotated[int, Meta(ge=1, le=MAX_BEAM)]
BatchSize = Annotated[int, Meta(ge=1, le=4096)]


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """Search and sampling"""

    beam: Beam = 4
    """The beam width. 1 is greedy decoding."""
    n_best: Beam = 1
    """How many hypotheses to return for each line. It widens the default beam, but can't be above one that you set."""
    length_penalty: Literal["paper", "average"] = "paper"
    """Rank hypotheses by log p / ((5 + n) / 6)^alpha, or by log p / n^alpha. Imported models and runs of the preset
    tiny use average."""
    alpha: Annotated[float, Meta(ge=-10, le=10)] = 0.6
    """The length penalty's exponent. Imported models use 1, and runs of the preset tiny use 1.3."""
    stopping: Literal["bound", "finished", "heuristic"] = "bound"
    """When beam search stops. bound: no live beam can still win. finished: `beam` hypotheses have finished (imported
    models). heuristic: that many have finished and rank above every live beam (the preset tiny)."""
    sample: bool = False
    """Sample each token instead of searching. --temperature, --top-k and --top-p turn this on."""
    temperature: Positive = 1.0
    """Divide the logits by this number before sampling."""
    top_k: Natural = 0
    """Sample from this many most likely tokens. 0 means all tokens."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Nucleus sampling: sample from the smallest set of tokens that holds this much probability."""
    seed: Seed = 0
    """The seed for sampling. The same seed and line number give the same sample."""
    min_length: Annotated[int, Meta(ge=0, le=MAX_LENGTH)] = 1
    """The minimum number of output tokens before end-of-sentence."""
    max_length: Annotated[int, Meta(ge=1, le=MAX_LENGTH)] | None = None
    """The maximum number of output tokens, with end-of-sentence. The default is twice the source's, plus a margin."""
    no_repeat_ngram: Annotated[int, Meta(ge=0, le=16)] = 0
    """Forbid any n-gram of this many tokens to appear twice. 0 turns this off."""
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    """Above 1, tokens that were already written become less likely."""
    batch_size: BatchSize | None = None
    """The maximum number of sentences that a device decodes at once. The default suits the model and the hardware."""

    @property
    def needs_token_log_probs(self) -> bool:
        return False
