"""The one description of a model. The paper's model, T5, Marian, BART and related models are values of it."""

from dataclasses import dataclass
from typing import Literal

from transformer.errors import TransformerError
from transformer.settings import Count, Fraction, Natural, NonNegative, check_settings

Activation = Literal["relu", "gelu", "gelu_tanh", "swish"]
# "sinusoidal" alternates sines and cosines; "sinusoidal_halves" puts all the sines first, and so does
# "sinusoidal_fairseq", whose waves are slightly longer.
Positions = Literal["sinusoidal", "sinusoidal_halves", "sinusoidal_fairseq", "learnt", "relative", "rotary", "none"]


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture. The defaults are the paper's base model. An impossible value is refused."""

    vocab_size: Count = 37_000
    width: Count = 512  # d_model
    feed_forward: Count = 2048  # d_ff
    heads: Count = 8  # h
    head_width: Count = 64  # d_k and d_v
    encoder_layers: Count = 6  # N
    decoder_layers: Count = 6
    dropout: Fraction = 0.1  # P_drop

    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["post", "pre"] = "post"
    norm_epsilon: NonNegative = 1e-5
    embedding_norm: bool = False  # Normalise each stack's input, the sum of embedding and position.
    positions: Positions = "sinusoidal"
    position_offset: Natural = 0  # The first token's row in the table of positions.
    max_positions: Natural = 0  # With learnt positions, the most tokens in a sentence. Other kinds have no limit.
    relative_buckets: Natural = 32
    relative_max_distance: Natural = 128
    activation: Activation = "relu"
    gated: bool = False
    kv_heads: Count | None = None  # Grouped-query attention. None gives each head its own keys and values.
    qk_norm: bool = False  # RMSNorm on each head's queries and keys.

    # Which linear layers have a bias.
    attention_bias: bool = False
    feed_forward_bias: bool = True
    output_bias: bool = False
    scale_embeddings: bool = True  # By √width.
    scale_attention: bool = True  # By 1 / √head_width.
    scale_output: bool = False  # By 1 / √width, ahead of the output layer.
    tie_output: bool = True

    pad_id: Natural = 0
    start_id: Natural = 1
    end_id: Natural = 2

    def __post_init__(self) -> None:
        check_settings(ModelConfig, vars(self))
        for name in ("pad_id", "start_id", "end_id"):
            self._require(
                name, getattr(self, name) < self.vocab_size, f"It must be below vocab_size, {self.vocab_size}."
            )
        self._require("kv_heads", self.heads % self.key_value_heads == 0, f"It must divide heads, {self.heads}.")
        if self.positions == "rotary":
            self._require("head_width", self.head_width % 2 == 0, "Rotary positions need an even width for each head.")
        elif self.positions.startswith("sinusoidal"):
            self._require("width", self.width % 2 == 0, "Sinusoidal positions need an even width.")
        elif self.positions == "learnt":
            self._require("max_positions", self.max_positions > 0, "Learnt positions need a table of at least one row.")
        elif self.positions == "relative":
            self._require("relative_buckets", self.relative_buckets >= 4, "Relative positions need at least 4.")
            is_far = self.relative_max_distance > self.relative_buckets // 2
            self._require("relative_max_distance", is_far, "It must be above half of relative_buckets.")

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    def _require(self, name: str, is_possible: bool, reason: str) -> None:
        if not is_possible:
            raise TransformerError(f"{name} can't be {getattr(self, name)}. {reason}")
