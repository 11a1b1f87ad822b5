"""Exports a model of an imported family to transformers, and runs it there to check the export."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from transformer.data.store import Sentences
from transformer.decoding.tasks import stored_prompt
from transformer.errors import TransformerError
from transformer.files import write_json
from transformer.interop.families import FAMILIES
from transformer.interop.generation import generation_settings, task_settings
from transformer.interop.importer import GENERATION_CONFIG
from transformer.storage.folder import StoredModel
from transformer.tokenizers.huggingface import TOKENIZER_CONFIG_FILE, read_tokenizer_config

PACKAGES = ("transformers", "torch")
BANS_IN_WEIGHTS = False


def write(model: StoredModel, folder: Path) -> None:
    config, generation_config = model.config, model.generation_config
    family, hf_format = FAMILIES[model.family], FAMILIES[model.family].hugging_face
    if hf_format is None:
        raise TransformerError("Only a model that came from Hugging Face can be exported in its format.")
    ids = {"pad_token_id": config.pad_id, "decoder_start_token_id": config.start_id, "eos_token_id": config.end_id}
    settings = hf_format.write_config(config) | ids | {"model_type": hf_format.model_type, "is_encoder_decoder": True}
    settings |= task_settings(hf_format, generation_config)
    own_class = getattr(model.tokenizer, "hugging_face_class", "")  # Such a tokenizer can go with any family.
    if tokenizer_class := own_class or hf_format.tokenizer_class:
        settings["tokenizer_class"] = tokenizer_class
    settings.setdefault(
        hf_format.length_setting, max(generation_config.max_source_length, generation_config.max_output_length)
    )

    # A field that changes when the settings are read back is one that the format can't express.
    ours = asdict(config) | ({} if own_class else {"tokenizer": model.tokenizer.kind})
    read_back = asdict(hf_format.read_config(settings)) | {"tokenizer": family.tokenizer.kind}
    if lost := [f"{name} = {value!r}" for name, value in ours.items() if value != read_back[name]]:
        raise TransformerError(f"transformers' {family.name} can't express {', '.join(lost)}. Try --to ctranslate2.")

    params = flatten_dict(model.params, sep="/")
    tensors = {hf_name: np.ascontiguousarray(params[name]) for name, hf_name in hf_format.weight_names(config).items()}
    if not config.tie_output:
        # Where the output layer is untied, transformers may not tie the two stacks' embeddings either.
        tensors |= dict.fromkeys(hf_format.table_aliases, tensors[hf_format.table_aliases[0]])
    save_file(hf_format.finish_export(config, tensors), folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", settings)
    write_json(folder / GENERATION_CONFIG, generation_settings(generation_config, config.end_id) | ids)
    for name, contents in model.tokenizer.files.items():
        (folder / name).write_bytes(contents)
    _write_languages(model, folder)


def _write_languages(model: StoredModel, folder: Path) -> None:
    """Otherwise transformers' tokenizer would mark every source as English, whatever the run was trained on."""
    prompt = stored_prompt(model)
    if model.tokenizer.needs_languages and prompt.source_language:
        languages = {"src_lang": prompt.source_language, "tgt_lang": prompt.target_language}
        write_json(folder / TOKENIZER_CONFIG_FILE, read_tokenizer_config(model.tokenizer.files) | languages)


def score(model: StoredModel, folder: Path, sources: Sentences, targets: Sentences) -> list[float]:
    """Return transformers' log p(target | source) for each pair."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.AutoTokenizer.from_pretrained(folder)  # This checks that the tokenizer loads.
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    with torch.no_grad():
        return [
            -len(target) * hf_model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).loss.item()
            for source, target in zip(sources, targets, strict=True)
        ]


def decode(
    model: StoredModel, folder: Path, sources: Sentences, forced_first: Sequence[int], max_tokens: int
) -> list[list[int]]:
    """Decode greedily, with only the folder's banned and forced tokens. `forced_first` applies if it forces none."""
    import torch
    import transformers

    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    token_settings = ("bad_words_ids", "decoder_start_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")
    settings = {name: getattr(hf_model.generation_config, name) for name in token_settings}
    if forced_first and not model.generation_config.forced_first:
        settings["forced_bos_token_id"] = forced_first[0]
    lengths = {"min_length": len(forced_first) + 2, "max_length": max_tokens + 1}
    hf_model.generation_config = transformers.GenerationConfig(**lengths, **settings)
    inputs = [torch.tensor([source]) for source in sources]
    return [hf_model.generate(ids, attention_mask=torch.ones_like(ids))[0, 1:].tolist() for ids in inputs]
