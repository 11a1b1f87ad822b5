"""The settings of training and the presets. The flags of `train.py` and the keys of its TOML file are these fields.

Each class is one group of flags in `--help`. A field's default applies wherever the preset has no value for it.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from transformer.data.corpus import CorpusTable, ValidSet
from transformer.decoding.options import SourceLength, Task
from transformer.model.config import Activation, Positions
from transformer.settings import (
    NO_FLAG,
    Count,
    Encoding,
    File,
    Folder,
    Fraction,
    LanguageCode,
    ModelName,
    Natural,
    NonNegative,
    Positive,
    Seed,
)

MIN_VOCAB_SIZE = 280

Preset = Literal["demo", "tiny", "small", "base", "big"]
BleuTokenizer = Literal["auto", "13a", "zh", "intl", "char", "none", "ja-mecab", "ko-mecab"]


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Run"""

    out: Folder = ""
    """The run's folder, or gs://BUCKET/RUN. If it holds an unfinished run, training resumes."""
    preset: Preset | None = None
    """The model's size and hyperparameters. The default is tiny, or demo if there is no training data."""
    config: File | None = None
    """A TOML file of settings, whose keys are the names of these flags."""
    seed: Seed = 0
    """The seed for the initial parameters, the order of the data and dropout."""
    prepare_only: bool = False
    """Train the tokenizer and tokenise the data, then stop. The same command without this flag starts at once."""


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    train: tuple[File, ...] = ()
    """Files of pairs, aligned files, a folder or a glob pattern. A data set's validation and test splits are left out.
    Without it, a new run trains on synthetic demo data."""
    valid: Annotated[tuple[str | ValidSet, ...], "FILE"] = ()
    """Validation data in the same forms, or named sets: news=a.tsv captions=b.en,b.de. The first set chooses the best
    checkpoint. NAME.prefix=TEXT sets a set's prefix; .columns, .encoding and the two languages work in the same way.
    The default is the validation split of --train, if it has one."""
    valid_split: Count | None = None
    """Hold out this many training pairs as the first validation set. They share no source with the other pairs, and
    in translation no target either."""
    corpus: Annotated[tuple[CorpusTable, ...], NO_FLAG] = ()
    """Several corpora, as [[corpus]] tables in the TOML file."""
    columns: Annotated[tuple[str | int, ...] | None, "COLUMN"] = None
    """The source column and the target column, as names, language tags, or numbers from 1."""
    encoding: Encoding | None = None
    """The files' encoding, if it is not UTF-8."""
    clean: bool = False
    """Remove duplicates, copied sources, wrong languages and implausible lengths, as `transformer clean` does."""
    exclude: tuple[File, ...] = ()
    """Test sets, as pairs or as lines of either side. Training pairs that share a text with them are removed."""
    objective: Literal["seq2seq", "span-corruption"] = "seq2seq"
    """seq2seq learns from pairs. span-corruption pre-trains on plain text, as T5 did: it hides 15% of the tokens, and
    the model writes them. Texts are joined, and cut so that a source has about --max-length tokens."""
    task: Task | None = None
    """What the model is trained to do, which decides how text is read in training and in decoding. It is stored with
    the run. The default is inferred from the prefix, the languages, the data and the initial model."""
    source_template: Annotated[str, "TEMPLATE"] | None = None
    """Build each source from several fields of a record, as in '{instruction}\\n\\n{input}'. The run stores it."""
    prefix: str | None = None
    """Text to put before each source. It is stored with the run, and decoding uses it too."""
    source_language: LanguageCode | None = None
    """The model's own code, or a plain one such as de. NLLB, M2M100 and mBART need it. It is stored with the run."""
    target_language: LanguageCode | None = None
    """The language of the targets. It also chooses BLEU's tokeniser."""
    max_length: Annotated[int, Meta(ge=2, le=2048)] = 256
    """Skip pairs with more tokens than this on either side. Unless you set it, only translation limits its sources by
    it: other tasks read them up to --max-source-length. A summariser's source is cut instead of being skipped."""
    max_source_length: SourceLength | None = None
    """The most tokens that the model reads at once. For translation, the default is about the longest training source.
    For other tasks it is the initial model's limit, and at least 512."""


@dataclass(frozen=True, kw_only=True)
class FineTuningSettings:
    """Fine-tuning"""

    init_from: ModelName | None = None
    """Fine-tune this model instead of training from scratch: a run's folder, or a Hugging Face name or folder."""
    checkpoint: Annotated[str | int, "best|latest|STEP"] = "best"
    """Which checkpoint to start from, if --init-from is a run."""
    lora_rank: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """Train only LoRA adapters of this rank, and freeze the model. 16 is usual."""
    freeze: tuple[Annotated[str, "PART"], ...] = ()
    """Parts that are not trained, such as encoder, embedding, cross_attention or 'decoder/layer_[0-2]'."""
    extend_vocabulary: bool | None = None
    """Add tokens for the characters that the training data has and the model's vocabulary lacks. By default, only a
    T5 gets tokens. In pre-training, it gets them if much of the text would be <unk>. In tasks other than translate,
    it gets them for the characters of its targets."""


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    """Tokenizer"""

    tokenizer: ModelName | None = None
    """Use this model's tokenizer instead of training one: a run's folder, or a Hugging Face name or folder."""
    vocab_size: Annotated[int, Meta(ge=MIN_VOCAB_SIZE, le=2**20)] | None = None
    """The maximum size of the joint BPE vocabulary. A small corpus gets fewer tokens."""
    max_han_piece: Count = 4
    """The maximum number of Chinese characters in one token."""
    tokenizer_sample: Count = 500_000
    """Train the tokenizer on a random sample of this many pairs."""


@dataclass(frozen=True, kw_only=True)
class ArchitectureSettings:
    """Architecture (with --init-from, that model's)"""

    width: Annotated[int, Meta(ge=2, le=16384, multiple_of=2)] | None = None
    """The hidden size: the paper's d_model."""
    feed_forward: Annotated[int, Meta(ge=1, le=131072)] | None = None
    """The inner size of the feed-forward networks: the paper's d_ff."""
    heads: Count | None = None
    """The number of attention heads. It must divide the width."""
    encoder_layers: Annotated[int, Meta(ge=1, le=128)] | None = None
    """The number of layers in the encoder."""
    decoder_layers: Annotated[int, Meta(ge=1, le=128)] | None = None
    """The number of layers in the decoder."""
    norm_position: Literal["post", "pre"] | None = None
    """LayerNorm after each residual sum, as in the paper, or before each sub-layer."""
    activation: Activation | None = None
    """The activation of the feed-forward networks."""
    positions: Positions | None = None
    """The position encoding: the paper's sinusoidal, T5's relative, BART's learnt, or rotary (RoPE)."""
    norm: Literal["layer", "rms"] | None = None
    """LayerNorm, which is the default, or RMSNorm."""
    gated: bool | None = None
    """Gate the feed-forward networks with a third matrix. With --activation swish, that is SwiGLU."""
    kv_heads: Count | None = None
    """Grouped-query attention: the number of key-value heads. It must divide --heads, which is the default."""
    qk_norm: bool | None = None
    """Apply RMSNorm to each head's queries and keys."""


@dataclass(frozen=True, kw_only=True)
class OptimizationSettings:
    """Optimisation"""

    steps: Count | None = None
    """The total number of steps. By default it follows from --epochs. A larger number extends a run."""
    epochs: Positive = 13
    """The number of passes over the corpus, if --steps is not set. A larger number extends a run."""
    max_steps: Count = 100_000
    """An upper limit on the steps that follow from the epochs. The default doesn't limit epochs that you set."""
    batch_tokens: Count = 2048
    """The global batch size, in target tokens without padding, over all devices and hosts."""
    optimizer: Literal["adam", "adamw", "muon"] = "muon"
    """With muon, Muon updates the layers' matrices and AdamW updates the other parameters."""
    learning_rate: Positive | None = None
    """Adam's peak learning rate. With --init-from, the default depends on the model's family and on --lora-rank.
    A resumed run may change it."""
    muon_rate: Positive = 0.01
    """Muon's peak learning rate. A resumed run may change it."""
    schedule: Literal["inverse_sqrt", "linear", "constant"] = "linear"
    """The learning-rate schedule after the warm-up: the paper's decay, a linear decay to zero, or no decay."""
    warmup_steps: Natural | None = None
    """The length of the warm-up. Unless the preset sets it, it is a tenth of the run."""
    weight_decay: NonNegative = 0.1
    """The weight decay of adamw and muon."""
    clip_norm: NonNegative = 1.0
    """Clip the gradient to this global norm. 0 turns clipping off."""
    label_smoothing: Fraction = 0.1
    """The share of each label's probability that is spread over the whole vocabulary."""
    dropout: Fraction = 0.1
    """Dropout on the embeddings and on each sub-layer's output."""
    source_dropout: Fraction = 0.0
    """Token dropout: the share of source tokens that are hidden in training. It helps on a small corpus."""
    target_dropout: Fraction = 0.0
    """Token dropout for the earlier target tokens that the decoder reads."""
    ema: Annotated[float, Meta(gt=0, lt=1), "DECAY"] | None = None
    """Keep an exponential moving average of the parameters, which validation and decoding use. 0.999 is usual."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """Validation, checkpoints and logs"""

    valid_every: Count | None = None
    """Validate and save after every N steps. The default is a fifth of the run, and at most 2,000."""
    bleu_lines: Count = 3000
    """Decode this many validation lines greedily, for BLEU, ROUGE and exact match."""
    bleu_tokenize: BleuTokenizer = "auto"
    """sacreBLEU's tokeniser. auto is zh for Chinese, char for other scripts without spaces, and otherwise 13a."""
    best_by: Literal["auto", "bleu", "rouge", "exact", "loss"] = "auto"
    """The validation metric that chooses the best checkpoint. rouge is ROUGE-L, and exact is exact match. auto is bleu
    for translation, loss for pre-training, and otherwise rouge."""
    patience: Count | None = None
    """Early stopping: stop after this many validations in a row without a new best checkpoint."""
    time_limit: Annotated[Positive, "MINUTES"] | None = None
    """Save and exit after this many minutes."""
    save_every: Count | None = None
    """Save a checkpoint after every N steps. The default is --valid-every."""
    keep_latest: Count = 3
    """How many of the newest checkpoints to keep."""
    keep_best: Count = 2
    """How many of the best checkpoints to keep as well."""
    log_every: Count = 50
    """Write a line to metrics.jsonl after every N steps."""
    report_to: tuple[Literal["wandb", "mlflow"], ...] = ()
    """Also send the settings and the metrics to these experiment trackers."""
    profile: Folder | None = None
    """Write a JAX profiler trace of a few steps to this folder."""


@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    """Devices, memory and hosts"""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of matmuls. Parameters stay float32. auto is bfloat16 on hardware where that is faster."""
    devices: Count | None = None
    """How many of this host's devices to use. The default is all of them."""
    accumulate: Count | None = None
    """Gradient accumulation: the number of micro-batches in a step. The default is the fewest that fit in memory."""
    remat: bool | None = None
    """Gradient checkpointing: recompute each layer in the backward pass. By default, only if nothing else fits."""
    shard_optimizer: bool | None = None
    """ZeRO-1: shard the optimizer's state over the devices. By default, only if it doesn't fit otherwise."""
    fsdp: bool | None = None
    """FSDP (ZeRO-3): shard the parameters and gradients too. By default, only if ZeRO-1 doesn't fit."""
    coordinator: Annotated[str, "HOST:PORT"] | None = None
    """For several hosts: the address of the first one, or auto on a TPU pod or under Slurm."""
    hosts: Count | None = None
    """The number of processes."""
    host_id: Natural | None = None
    """This process's number, from 0."""
    peer_timeout: Annotated[Count, "SECONDS"] = 60
    """Stop if another host is silent for this many seconds."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    RunSettings,
    DataSettings,
    FineTuningSettings,
    TokenizerSettings,
    ArchitectureSettings,
    OptimizationSettings,
    CheckpointSettings,
    HardwareSettings,
):
    """All the settings of training."""


ARCHITECTURE = tuple(ArchitectureSettings.__annotations__)
VARIANTS = ("norm", "gated", "kv_heads", "qk_norm")  # Unless one of these is set, a new model follows the paper.
TOKENIZER_TRAINING = ("vocab_size", "max_han_piece", "tokenizer_sample")

_PAPER: dict[str, Any] = {"activation": "relu", "positions": "sinusoidal"}
_PRE_NORM: dict[str, Any] = _PAPER | {"norm_position": "pre", "heads": 4}
# The values are from the paper's §3, §5 and table 3.
_BASE: dict[str, Any] = _PAPER | {
    "width": 512,
    "feed_forward": 2048,
    "heads": 8,
    "encoder_layers": 6,
    "decoder_layers": 6,
    "norm_position": "post",
    "vocab_size": 37_000,
    "batch_tokens": 25_000,
    "optimizer": "adam",
    "schedule": "inverse_sqrt",
    "learning_rate": (512 * 4000) ** -0.5,
    "warmup_steps": 4000,
    "epochs": 60,
    "keep_latest": 5,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": _PRE_NORM
    | {
        "width": 64,
        "feed_forward": 128,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "vocab_size": 1000,
        "dropout": 0.0,
        "batch_tokens": 768,
        "learning_rate": 0.005,
        "epochs": 1,
        "max_steps": 400,
    },
    "tiny": _PRE_NORM
    | {
        "width": 128,
        "feed_forward": 256,
        "encoder_layers": 4,
        "decoder_layers": 4,
        "vocab_size": 8000,
        "max_han_piece": 1,  # A small corpus has too few examples of each Chinese word.
        # On a small corpus, token dropout helps more than further dropout on activations.
        "source_dropout": 0.05,
        "target_dropout": 0.15,
        "label_smoothing": 0.2,
        "learning_rate": 0.008,
        "weight_decay": 0.2,
    },
    "small": _PRE_NORM
    | {
        "width": 256,
        "feed_forward": 1024,
        "encoder_layers": 6,
        "decoder_layers": 4,
        "vocab_size": 16_000,
        "dropout": 0.15,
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
FINE_TUNING: dict[str, Any] = {"optimizer": "adamw", "weight_decay": 0.01, "epochs": 3}
# Span corruption already adds noise, so pre-training adds no other.
PRE_TRAINING: dict[str, Any] = {"label_smoothing": 0.0, "source_dropout": 0.0, "target_dropout": 0.0}
# A preset's other values are for training from scratch, so fine-tuning ignores them.
FINE_TUNING_TAKES_FROM_PRESET = ("batch_tokens", "muon_rate", "max_steps", "keep_latest")

# These decoding options are stored with a preset's new runs. With the paper's length penalty, `tiny` writes too little.
# A stronger penalty loosens the bound on live beams, and waiting for that bound would nearly double a search's time.
DECODING: dict[str, dict[str, Any]] = {"tiny": {"length_penalty": "average", "alpha": 1.3, "stopping": "heuristic"}}


def preset_values(preset: str, fine_tuning: bool = False, pre_training: bool = False) -> dict[str, Any]:
    """The values that replace the fields' defaults in a run of this preset."""
    values = PRESETS[preset]
    if fine_tuning:
        values = {name: values[name] for name in FINE_TUNING_TAKES_FROM_PRESET if name in values} | FINE_TUNING
    return values | PRE_TRAINING if pre_training else values
