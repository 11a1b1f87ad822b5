"""Reads a Hugging Face model into ours."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from transformer.errors import TransformerError, first_line
from transformer.interop.families import FAMILIES
from transformer.interop.families.family import HuggingFaceForm, Settings, Unsupported
from transformer.interop.generation import read_usage
from transformer.interop.hub import Repository
from transformer.model.config import ModelConfig
from transformer.model.network import Params, param_shapes
from transformer.storage.folder import StoredModel
from transformer.terminal import note
from transformer.text.added_tokens import OLDER_LIST
from transformer.text.kinds import import_tokenizer
from transformer.text.tokenizer import Tokenizer

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# They name the added tokens, and an export hands them on.
OTHER_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", OLDER_LIST, "spiece.model")
TARGET_VOCABULARY = "target_vocab.json"
GENERATION = "generation_config.json"
OUTPUT_KERNEL = "lm_head.weight"


def import_model(name: str) -> StoredModel:
    repository = Repository(name)
    settings = _read_json(repository.require("config.json"))
    family = FAMILIES.get(str(settings.get("model_type")))
    if family is None or (form := family.hugging_face) is None:
        known = [name for name, each in FAMILIES.items() if each.hugging_face]
        raise TransformerError(
            f"{name}: its architecture, {settings.get('model_type')!r}, isn't supported. These are: {', '.join(known)}."
        )
    try:
        config = form.read_config(settings)
    except Unsupported as error:
        raise TransformerError(f"{name}: its setting {error} isn't supported.") from error
    except KeyError as error:
        raise TransformerError(f"{name}: its config.json lacks {error}.") from error

    # The weights are fetched last, so where they are present, so is every small file that exists.
    downloaded = any(map(repository.cached, WEIGHT_FILES))
    found = repository.optional([GENERATION], ask_hub=not downloaded)
    usage = read_usage(form, settings, _read_json(found[GENERATION]) if found else {}, name)
    tokenizer = _read_tokenizer(repository, form, family.tokenizer.kind, downloaded)
    # Unless an earlier release fetched them: it never asked for the list that alone explains Marian's spare ids.
    has_spare_ids = "vocab.json" in tokenizer.files and tokenizer.size < config.vocab_size
    if downloaded and has_spare_ids and _lists_added_tokens(repository):
        tokenizer = _read_tokenizer(repository, form, family.tokenizer.kind, downloaded)
    if tokenizer.size > config.vocab_size:
        raise TransformerError(f"{name}: its tokenizer has {tokenizer.size} ids, and its model {config.vocab_size}.")
    config, params = _params(form, config, _read_tensors(repository, repository.require(*WEIGHT_FILES)), name)
    return StoredModel(family.name, config, tokenizer, usage, params, origin=name)


def _read_tokenizer(repository: Repository, form: HuggingFaceForm, kind: str, downloaded: bool) -> Tokenizer:
    files = {file: repository.require(file) for file in form.tokenizer_files}
    files |= repository.optional([*OTHER_TOKENIZER_FILES, TARGET_VOCABULARY], ask_hub=not downloaded)
    settings = _read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    targets, sources = files.pop(TARGET_VOCABULARY, None), files.get("vocab.json")
    if settings.get("separate_vocabs", targets and sources and _read_json(targets) != _read_json(sources)):
        raise TransformerError(
            f"{repository.name}: its targets have a vocabulary of their own (separate_vocabs, {TARGET_VOCABULARY}), "
            "which isn't supported."
        )
    return import_tokenizer(kind, {file: path.read_bytes() for file, path in files.items()}, repository.name)


def _lists_added_tokens(repository: Repository) -> bool:
    try:
        return repository.find(OLDER_LIST) is not None
    except TransformerError:
        note(f"Warning: {repository.name} has ids without a token, and the hub can't be asked for its {OLDER_LIST}.")
        return False


def _params(
    form: HuggingFaceForm, config: ModelConfig, tensors: dict[str, Any], name: str
) -> tuple[ModelConfig, Params]:
    tables = [tensors[alias] for alias in form.table_aliases if alias in tensors]
    if any(not np.array_equal(table, tables[-1]) for table in tables[-2:-1]):
        raise TransformerError(f"{name}: its encoder and decoder have different embeddings, which isn't supported.")
    if tables:
        tensors[form.table_aliases[0]] = tables[-1]
        # Whatever the config says, transformers uses a stored output layer that differs from the table.
        if config.tie_output and OUTPUT_KERNEL in tensors and not np.array_equal(tensors[OUTPUT_KERNEL], tables[-1]):
            config = replace(config, tie_output=False)
    shapes, params = flatten_dict(param_shapes(config), sep="/"), {}
    for ours, theirs in form.weight_names(config).items():
        if theirs not in tensors:
            raise TransformerError(f"{name}: its weights lack {theirs}.")
        tensor, shape = tensors.pop(theirs), shapes[ours].shape
        if tensor.shape not in (shape, (1, *shape)):
            raise TransformerError(f"{name}: {theirs} has the shape {tensor.shape}, but config.json implies {shape}.")
        params[ours] = tensor.reshape(shape).astype(np.float32, copy=False)
    return config, unflatten_dict(params, sep="/")


def _read_tensors(repository: Repository, path: Path) -> dict[str, Any]:
    if path.name.endswith(".index.json"):
        shards = sorted({Path(shard).name for shard in _read_json(path).get("weight_map", {}).values()})
        paths = [repository.require(shard) for shard in shards]
    else:
        paths = [path]
    return {key: tensor for each in paths for key, tensor in _read_file(each, repository.is_local).items()}


def _read_file(path: Path, may_change: bool) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        return _read_pytorch(path)
    try:
        with safe_open(path, "numpy") as file:
            mapped = {} if may_change else _mapped_floats(path)
            return {key: mapped[key] if key in mapped else file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise TransformerError(f"{path}: is damaged: {first_line(error)}") from error


def _mapped_floats(path: Path) -> dict[str, np.ndarray]:
    """The float32 tensors of a file that safetensors has checked, without the copies that it would make."""
    contents = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    return {
        key: contents[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for key, entry in json.loads(contents[8:start].tobytes()).items()
        if key != "__metadata__" and entry["dtype"] == "F32"
    }


def _read_pytorch(path: Path) -> dict[str, Any]:
    try:
        import torch
    except ImportError as error:
        raise TransformerError(
            f"{path}: only PyTorch can read this format, and the model has no safetensors file. "
            'Run: pip install "torch>=2.6"'
        ) from error
    if torch.__version__ < "2.6":  # A TorchVersion, which compares by number.
        raise TransformerError(f'{path}: this PyTorch can\'t read it safely. Run: pip install "torch>=2.6"')
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensor.detach().float().numpy() for key, tensor in tensors.items()}
    except Exception as error:
        raise TransformerError(f"{path}: is damaged, or holds something other than weights.") from error


def _read_json(path: Path) -> Settings:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TransformerError(f"{path}: not valid JSON: {first_line(error)}") from error
