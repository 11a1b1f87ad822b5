"""Imports a Hugging Face model: its config, generation config, tokenizer and weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.errors import TransformerError
from transformer.interop.families import FAMILIES
from transformer.interop.families.family import Family, HuggingFaceFormat, Settings, UnsupportedSetting
from transformer.interop.generation import read_generation_config
from transformer.interop.hub import CONFIG, Repository, read_json
from transformer.interop.weights import are_equal, read_tensors
from transformer.model.config import ModelConfig
from transformer.model.network import Params, param_shapes
from transformer.storage.folder import StoredModel
from transformer.terminal import note
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.families import IMPORTED_TOKENIZERS, import_tokenizer
from transformer.tokenizers.huggingface import ADDED_TOKENS_FILE, TOKENIZER_CONFIG_FILE
from transformer.tokenizers.plain_vocabularies import BY_CLASS, VOCABULARY_FILE, WordPieceTokenizer

# These files list the added tokens, and are kept so that an export can write them back.
OTHER_TOKENIZER_FILES = (TOKENIZER_CONFIG_FILE, "special_tokens_map.json", ADDED_TOKENS_FILE, "spiece.model")
TARGET_VOCABULARY = "target_vocab.json"
GENERATION_CONFIG = "generation_config.json"
OUTPUT_KERNEL = "lm_head.weight"


def import_model(name: str) -> StoredModel:
    """Import a folder or a hub name. The parameters are lazy: `np.asarray` reads each one from its file."""
    repository = Repository(name)
    model, hf_format = _import_without_params(repository)
    config, params = _convert_tensors(hf_format, model.config, read_tensors(repository), name)
    return replace(model, config=config, params=params)


def import_without_params(name: str) -> StoredModel:
    """Import a model for its tokenizer. Its weights are neither downloaded nor needed."""
    return _import_without_params(Repository(name))[0]


def import_architecture(name: str) -> tuple[str, ModelConfig]:
    """Return a model's family and architecture. Of its files, only config.json is needed."""
    family, hf_format, _, config = _read_config(Repository(name))
    # Only the weights would tell for certain, but the published models of this kind are all untied.
    return family.name, replace(config, tie_output=False) if _may_be_untied(hf_format, config) else config


def _read_config(repository: Repository) -> tuple[Family, HuggingFaceFormat, Settings, ModelConfig]:
    name, settings = repository.name, read_json(repository.require(CONFIG))
    family, hf_format = _detect_family(repository, settings)
    settings = hf_format.defaults | settings
    try:
        return family, hf_format, settings, hf_format.read_config(settings)
    except UnsupportedSetting as error:
        raise TransformerError(f"{name}: its setting {error} isn't supported.") from error
    except KeyError as error:
        raise TransformerError(f"{name}: its config.json lacks {error}.") from error
    except TransformerError as error:
        raise TransformerError(f"{name}: its config.json describes an impossible model: {error}") from error


def _import_without_params(repository: Repository) -> tuple[StoredModel, HuggingFaceFormat]:
    name, (family, hf_format, settings, config) = repository.name, _read_config(repository)
    found = repository.find_optional(GENERATION_CONFIG, warn=True)
    generation = read_json(found) if found else {}
    generation_config = read_generation_config(hf_format, settings, generation, name)
    if any(token >= config.vocab_size for token in generation_config.forced_first):
        raise TransformerError(
            f"{name}: its forced_bos_token_id, {generation_config.forced_first[0]}, is not one of its ids."
        )
    tokenizer = _read_tokenizer(repository, _tokenizer_kind(repository, family, settings), config.vocab_size)
    if tokenizer.kind == "wordpiece" and tokenizer.end_id != config.end_id:
        raise TransformerError(f"{name}: its eos_token_id, {config.end_id}, is not [SEP], which ends each text.")
    if tokenizer.size > config.vocab_size:
        raise TransformerError(f"{name}: its tokenizer has {tokenizer.size} ids, and its model {config.vocab_size}.")
    return StoredModel(family.name, config, tokenizer, generation_config, {}, origin=name), hf_format


def _detect_family(repository: Repository, settings: Settings) -> tuple[Family, HuggingFaceFormat]:
    """The `model_type` decides. Where two families share one, as M2M100 and NLLB do, the tokenizer class decides."""
    formats = [(family, family.hugging_face) for family in FAMILIES.values() if family.hugging_face]
    model_type = settings.get("model_type")
    matches = [(family, hf_format) for family, hf_format in formats if hf_format.model_type == model_type]
    if not matches:
        supported = ", ".join(dict.fromkeys(hf_format.model_type for _, hf_format in formats))
        raise TransformerError(
            f"{repository.name}: its architecture, {model_type!r}, isn't supported. These are: {supported}."
        )
    if len(matches) == 1:
        return matches[0]
    tokenizer_class = _tokenizer_class(repository, settings)
    for family, hf_format in matches:
        if tokenizer_class in ("", hf_format.tokenizer_class):
            return family, hf_format
    raise _unsupported_tokenizer(repository, tokenizer_class)


def _tokenizer_class(repository: Repository, settings: Settings) -> str:
    found = repository.find_optional(TOKENIZER_CONFIG_FILE)
    named = (read_json(found) if found else {}).get("tokenizer_class") or settings.get("tokenizer_class")
    return str(named or "").removesuffix("Fast")


def _tokenizer_kind(repository: Repository, family: Family, settings: Settings) -> str:
    """A model may name another tokenizer than its family's. An unknown one is tried if it has the family's files."""
    tokenizer_class = _tokenizer_class(repository, settings)
    if tokenizer_class in BY_CLASS:
        return BY_CLASS[tokenizer_class].kind
    try:
        _find_vocabulary_files(repository, family.tokenizer.kind)
    except TransformerError:
        if not repository.find_optional(VOCABULARY_FILE):
            raise
        if tokenizer_class:
            raise _unsupported_tokenizer(repository, tokenizer_class) from None
        return WordPieceTokenizer.kind
    return family.tokenizer.kind


def _unsupported_tokenizer(repository: Repository, tokenizer_class: str) -> TransformerError:
    return TransformerError(f"{repository.name}: its tokenizer_class, {tokenizer_class!r}, isn't supported.")


def _read_tokenizer(repository: Repository, kind: str, vocab_size: int) -> Tokenizer:
    files = _find_vocabulary_files(repository, kind)
    # Only a tokenizer with a vocab.json can have a second one for its targets.
    for file in (*OTHER_TOKENIZER_FILES, *[TARGET_VOCABULARY] * ("vocab.json" in files)):
        if found := repository.find_optional(file, warn=file == TOKENIZER_CONFIG_FILE):
            files[file] = found
    settings = read_json(files[TOKENIZER_CONFIG_FILE]) if TOKENIZER_CONFIG_FILE in files else {}
    targets, sources = files.pop(TARGET_VOCABULARY, None), files.get("vocab.json")
    if settings.get("separate_vocabs", targets and sources and read_json(targets) != read_json(sources)):
        raise TransformerError(
            f"{repository.name}: its targets have a vocabulary of their own (separate_vocabs, {TARGET_VOCABULARY}), "
            "which isn't supported."
        )
    contents = {file: path.read_bytes() for file, path in files.items()}
    return import_tokenizer(kind, contents, repository.name, vocab_size)


def _find_vocabulary_files(repository: Repository, kind: str) -> dict[str, Path]:
    """Return the first complete set of files from which the tokenizer can be built."""
    choices = IMPORTED_TOKENIZERS[kind].file_choices
    for lookup in (repository.find_optional, repository.find):
        for choice in choices:
            if len(found := {file: path for file in choice if (path := lookup(file))}) == len(choice):
                return found
    missing = [next(file for file in choice if not repository.find_cached(file)) for choice in choices]
    raise repository.missing_error(missing)


def _convert_tensors(
    hf_format: HuggingFaceFormat, config: ModelConfig, tensors: dict[str, Any], name: str
) -> tuple[ModelConfig, Params]:
    """Arrange the tensors as our parameter tree. The config changes if the output layer turns out to be untied."""
    tensors = hf_format.begin_import(config, tensors)
    tables = [tensors[alias] for alias in hf_format.table_aliases if alias in tensors]
    if not tables and config.tie_output and OUTPUT_KERNEL in tensors:
        tables = [tensors.pop(OUTPUT_KERNEL)]  # safetensors keeps tied weights under just one of their names.
    if any(not are_equal(table, tables[-1]) for table in tables[-2:-1]):
        raise TransformerError(f"{name}: its encoder and decoder have different embeddings, which isn't supported.")
    if tables:
        tensors[hf_format.table_aliases[0]] = tables[-1]
        if config.tie_output and OUTPUT_KERNEL in tensors and not are_equal(tensors[OUTPUT_KERNEL], tables[-1]):
            if _may_be_untied(hf_format, config):
                config = replace(config, tie_output=False)
            else:
                note(
                    f"Warning: {name}: its {OUTPUT_KERNEL} differs from the embedding table, and is ignored, since the "
                    "model is tied. If it isn't, set tie_word_embeddings to false in its config.json."
                )
    shapes, params = flatten_dict(param_shapes(config), sep="/"), {}
    for param_name, hf_name in hf_format.weight_names(config).items():
        if hf_name not in tensors:
            raise TransformerError(f"{name}: its weights lack {hf_name}.")
        tensor, shape = tensors.pop(hf_name), shapes[param_name].shape
        if tensor.shape not in (shape, (1, *shape)):
            raise TransformerError(f"{name}: {hf_name} has the shape {tensor.shape}, but config.json implies {shape}.")
        params[param_name] = tensor.reshape(shape)
    return config, unflatten_dict(params, sep="/")


def _may_be_untied(hf_format: HuggingFaceFormat, config: ModelConfig) -> bool:
    """transformers 5 saves every T5 as tied, though only the original T5, with no gates and a scaled output, is."""
    return hf_format.model_type in ("t5", "mt5") and (config.gated or not config.scale_output)
