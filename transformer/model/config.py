"""The one description of a model. The paper's model, T5, Marian, BART and related models are values of it."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["relu", "gelu", "gelu_tanh", "swish"]
# "sinusoidal" alternates sines and cosines; "sinusoidal_halves" puts all the sines first, and so does
# "sinusoidal_fairseq", whose waves are slightly longer.
Positions = Literal["sinusoidal", "sinusoidal_halves", "sinusoidal_fairseq", "learnt", "relative", "none"]


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture. The defaults are the paper's base model."""

    vocab_size: int = 37_000
    width: int = 512  # d_model
    feed_forward: int = 2048  # d_ff
    heads: int = 8  # h
    head_width: int = 64  # d_k and d_v
    encoder_layers: int = 6  # N
    decoder_layers: int = 6
    dropout: float = 0.1  # P_drop

    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["post", "pre"] = "post"
    norm_epsilon: float = 1e-5
    embedding_norm: bool = False  # Normalise each stack's input, the sum of embedding and position.
    positions: Positions = "sinusoidal"
    position_offset: int = 0  # The first token's row in the table of positions.
    max_positions: int = 0  # With learnt positions, the most tokens in a sentence. Other kinds have no limit.
    relative_buckets: int = 32
    relative_max_distance: int = 128
    activation: Activation = "relu"
    gated: bool = False

    # Which linear layers have a bias.
    attention_bias: bool = False
    feed_forward_bias: bool = True
    output_bias: bool = False
    scale_embeddings: bool = True  # By √width.
    scale_attention: bool = True  # By 1 / √head_width.
    scale_output: bool = False  # By 1 / √width, ahead of the output layer.
    tie_output: bool = True

    pad_id: int = 0
    start_id: int = 1
    end_id: int = 2
