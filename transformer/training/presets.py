"""The presets: what each changes from TrainConfig's defaults."""

from typing import Any

_BASE: dict[str, Any] = {
    # Paper §3, §5 and table 3.
    "width": 512,
    "feed_forward": 2048,
    "heads": 8,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "norm_position": "post",
    "activation": "relu",
    "positions": "sinusoidal",
    "vocab_size": 37_000,
    "dropout": 0.1,
    "batch_tokens": 25_000,
    "optimizer": "adam",
    "schedule": "inverse_sqrt",
    "learning_rate": (512 * 4000) ** -0.5,
    "warmup_steps": 4000,
    "epochs": 60,
    "max_steps": 100_000,
    "keep_latest": 5,
}

_TINY: dict[str, Any] = {
    "width": 128,
    "feed_forward": 256,
    "heads": 4,
    "encoder_layers": 4,
    "decoder_layers": 4,
    "norm_position": "pre",
    "activation": "relu",
    "positions": "sinusoidal",
    "vocab_size": 8000,
}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": _TINY
    | {
        "width": 64,
        "feed_forward": 128,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "vocab_size": 1000,
        "dropout": 0.0,
        "batch_tokens": 768,
        "epochs": 1,
        "max_steps": 400,
    },
    "tiny": _TINY
    | {
        "max_han_piece": 1,  # A small corpus has too few examples of each Chinese word.
        # On a small corpus, hiding tokens does more than hiding activations.
        "dropout": 0.1,
        "source_dropout": 0.05,
        "target_dropout": 0.15,
        "label_smoothing": 0.2,
        "learning_rate": 0.008,
        "weight_decay": 0.2,
        "epochs": 13,
    },
    "small": _TINY
    | {
        "width": 256,
        "feed_forward": 1024,
        "encoder_layers": 6,
        "decoder_layers": 4,
        "vocab_size": 16_000,
        "batch_tokens": 8192,
        "learning_rate": 0.002,
        "muon_rate": 0.005,
        "epochs": 30,
    },
    "base": _BASE,
    "big": _BASE
    | {
        "width": 1024,
        "feed_forward": 4096,
        "heads": 16,
        "dropout": 0.3,
        "learning_rate": (1024 * 4000) ** -0.5,
        "max_steps": 300_000,
        "keep_latest": 20,
    },
}

# What release 0.1's `tiny` had instead. Its runs go on with these.
FORMER_TINY: dict[str, Any] = {
    "max_han_piece": 4,
    "dropout": 0.15,
    "source_dropout": 0.0,
    "target_dropout": 0.0,
    "label_smoothing": 0.1,
    "learning_rate": 0.005,
    "weight_decay": 0.1,
    "epochs": 12,
}

# What a preset's new runs remember for decoding. With the paper's penalty, `tiny` writes too little.
# A stronger one loosens the bound on live beams, and waiting for that would nearly double a search's time.
DECODING: dict[str, dict[str, Any]] = {"tiny": {"length_penalty": "average", "alpha": 1.3, "stopping": "heuristic"}}

# What the initial model decides when there is one.
ARCHITECTURE = (
    *("width", "feed_forward", "heads", "encoder_layers", "decoder_layers"),
    *("norm_position", "activation", "positions"),
)

# With --init-from, these replace the preset's.
FINE_TUNING: dict[str, Any] = dict.fromkeys((*ARCHITECTURE, "vocab_size", "learning_rate", "warmup_steps")) | {
    "max_han_piece": 4,  # Unused, but recorded, so it must stay as earlier runs have it.
    "optimizer": "adamw",
    "weight_decay": 0.01,
    "schedule": "linear",
    "dropout": 0.1,
    "source_dropout": 0.0,
    "target_dropout": 0.0,
    "label_smoothing": 0.1,
    "epochs": 3,
}
