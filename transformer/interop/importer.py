"""Reads a Hugging Face model into ours."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from transformer.errors import TransformerError
from transformer.interop.families import FAMILIES
from transformer.interop.families.family import Family, HuggingFaceFormat, Settings, Unsupported
from transformer.interop.generation import read_generation_config
from transformer.interop.hub import Repository, read_json
from transformer.interop.weights import WEIGHT_FILES, are_equal, read_tensors
from transformer.model.config import ModelConfig
from transformer.model.network import Params, param_shapes
from transformer.storage.folder import StoredModel
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.families import IMPORTED, import_tokenizer
from transformer.tokenizers.huggingface import OLDER_LIST, SETTINGS

# They name the added tokens, and an export hands them on.
OTHER_TOKENIZER_FILES = (SETTINGS, "special_tokens_map.json", OLDER_LIST, "spiece.model")
TARGET_VOCABULARY = "target_vocab.json"
GENERATION = "generation_config.json"
OUTPUT_KERNEL = "lm_head.weight"


def import_model(name: str) -> StoredModel:
    """Its weights are left unread: `np.asarray` gives each."""
    repository = Repository(name)
    settings = read_json(repository.require("config.json"))
    # The weights are fetched last, so where they are present, so is every small file that exists.
    downloaded = any(map(repository.cached, WEIGHT_FILES))
    family, form = _family(repository, settings, downloaded)
    settings = form.defaults | settings
    try:
        config = form.read_config(settings)
    except Unsupported as error:
        raise TransformerError(f"{name}: its setting {error} isn't supported.") from error
    except KeyError as error:
        raise TransformerError(f"{name}: its config.json lacks {error}.") from error

    found = repository.optional([GENERATION], ask_hub=not downloaded)
    generation_config = read_generation_config(form, settings, read_json(found[GENERATION]) if found else {}, name)
    if any(token >= config.vocab_size for token in generation_config.forced_first):
        raise TransformerError(
            f"{name}: its forced_bos_token_id, {generation_config.forced_first[0]}, is not one of its ids."
        )
    tokenizer = _read_tokenizer(repository, family.tokenizer.kind, config.vocab_size, downloaded)
    if tokenizer.size > config.vocab_size:
        raise TransformerError(f"{name}: its tokenizer has {tokenizer.size} ids, and its model {config.vocab_size}.")
    config, params = _params(form, config, read_tensors(repository), name)
    return StoredModel(family.name, config, tokenizer, generation_config, params, origin=name)


def _family(repository: Repository, settings: Settings, downloaded: bool) -> tuple[Family, HuggingFaceFormat]:
    forms = [(family, family.hugging_face) for family in FAMILIES.values() if family.hugging_face]
    model_type = settings.get("model_type")
    fitting = [(family, form) for family, form in forms if form.model_type == model_type]
    if not fitting:
        known = ", ".join(dict.fromkeys(form.model_type for _, form in forms))
        raise TransformerError(
            f"{repository.name}: its architecture, {model_type!r}, isn't supported. These are: {known}."
        )
    if len(fitting) == 1:
        return fitting[0]
    found = repository.optional([SETTINGS], ask_hub=not downloaded)
    of_tokenizer = read_json(found[SETTINGS]) if found else {}
    named = of_tokenizer.get("tokenizer_class") or settings.get("tokenizer_class")
    for family, form in fitting:
        if not named or str(named).removesuffix("Fast") == form.tokenizer_class:
            return family, form
    raise TransformerError(f"{repository.name}: its tokenizer_class, {named!r}, isn't supported.")


def _vocabulary_files(repository: Repository, kind: str, downloaded: bool) -> dict[str, Path]:
    """The best of the sets of files from which the tokenizer can be made."""
    choices = IMPORTED[kind].file_choices
    for ask_hub in (False, True) if downloaded else (True,):
        for choice in choices:
            if len(found := repository.optional(choice, ask_hub)) == len(choice):
                return found
    raise repository.lacks([next(file for file in choice if not repository.cached(file)) for choice in choices])


def _read_tokenizer(repository: Repository, kind: str, rows: int, downloaded: bool) -> Tokenizer:
    files = _vocabulary_files(repository, kind, downloaded)
    files |= repository.optional([*OTHER_TOKENIZER_FILES, TARGET_VOCABULARY], ask_hub=not downloaded)
    settings = read_json(files[SETTINGS]) if SETTINGS in files else {}
    targets, sources = files.pop(TARGET_VOCABULARY, None), files.get("vocab.json")
    if settings.get("separate_vocabs", targets and sources and read_json(targets) != read_json(sources)):
        raise TransformerError(
            f"{repository.name}: its targets have a vocabulary of their own (separate_vocabs, {TARGET_VOCABULARY}), "
            "which isn't supported."
        )
    return import_tokenizer(kind, {file: path.read_bytes() for file, path in files.items()}, repository.name, rows)


def _params(
    form: HuggingFaceFormat, config: ModelConfig, tensors: dict[str, Any], name: str
) -> tuple[ModelConfig, Params]:
    tensors = form.begin_import(config, tensors)
    tables = [tensors[alias] for alias in form.table_aliases if alias in tensors]
    if not tables and config.tie_output and OUTPUT_KERNEL in tensors:
        tables = [tensors.pop(OUTPUT_KERNEL)]  # safetensors keeps tied weights under just one of their names.
    if any(not are_equal(table, tables[-1]) for table in tables[-2:-1]):
        raise TransformerError(f"{name}: its encoder and decoder have different embeddings, which isn't supported.")
    if tables:
        tensors[form.table_aliases[0]] = tables[-1]
        # Whatever the config says, transformers uses a stored output layer that differs from the table.
        if config.tie_output and OUTPUT_KERNEL in tensors and not are_equal(tensors[OUTPUT_KERNEL], tables[-1]):
            config = replace(config, tie_output=False)
    shapes, params = flatten_dict(param_shapes(config), sep="/"), {}
    for ours, theirs in form.weight_names(config).items():
        if theirs not in tensors:
            raise TransformerError(f"{name}: its weights lack {theirs}.")
        tensor, shape = tensors.pop(theirs), shapes[ours].shape
        if tensor.shape not in (shape, (1, *shape)):
            raise TransformerError(f"{name}: {theirs} has the shape {tensor.shape}, but config.json implies {shape}.")
        params[ours] = tensor.reshape(shape)
    return config, unflatten_dict(params, sep="/")
