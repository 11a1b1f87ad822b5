"""Writes a model of an imported family for transformers."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from transformer.data.store import Sentences
from transformer.decoding.tasks import stored_task
from transformer.errors import TransformerError
from transformer.files import write_json
from transformer.interop.families import FAMILIES
from transformer.interop.families.fairseq import MARIAN, MARIAN_FORMAT
from transformer.interop.generation import write_generation, write_task
from transformer.interop.importer import GENERATION
from transformer.storage.folder import StoredModel
from transformer.tokenizers.huggingface import SETTINGS, settings_of

TOOLKIT = ("transformers", "torch")
BANS_IN_WEIGHTS = False


def write(model: StoredModel, folder: Path) -> None:
    config, generation_config = model.config, model.generation_config
    family, form = FAMILIES[model.family], FAMILIES[model.family].hugging_face
    if form is None:
        family, form = MARIAN, MARIAN_FORMAT  # The nearest, so that the error can say what stands in the way.
    ids = {"pad_token_id": config.pad_id, "decoder_start_token_id": config.start_id, "eos_token_id": config.end_id}
    settings = form.write_config(config) | ids | {"model_type": form.model_type, "is_encoder_decoder": True}
    settings |= write_task(form, generation_config) | (
        {"tokenizer_class": form.tokenizer_class} if form.tokenizer_class else {}
    )
    settings.setdefault(
        form.length_setting, max(generation_config.max_source_length, generation_config.max_output_length)
    )

    ours = asdict(config) | {"tokenizer": model.tokenizer.kind}
    read_back = asdict(form.read_config(settings)) | {"tokenizer": family.tokenizer.kind}
    if lost := [f"{name} = {value!r}" for name, value in ours.items() if value != read_back[name]]:
        raise TransformerError(f"transformers' {family.name} can't express {', '.join(lost)}. Try --to ctranslate2.")

    params = flatten_dict(model.params, sep="/")
    tensors = {theirs: np.ascontiguousarray(params[name]) for name, theirs in form.weight_names(config).items()}
    if not config.tie_output:
        # Where the output layer is untied, transformers may not tie the two stacks' embeddings either.
        tensors |= dict.fromkeys(form.table_aliases, tensors[form.table_aliases[0]])
    save_file(form.finish_export(config, tensors), folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", settings)
    write_json(folder / GENERATION, write_generation(generation_config, config.end_id) | ids)
    for name, contents in model.tokenizer.files.items():
        (folder / name).write_bytes(contents)
    _write_languages(model, folder)


def _write_languages(model: StoredModel, folder: Path) -> None:
    """Otherwise transformers' tokenizer would mark every source as English, whatever the run was trained on."""
    task = stored_task(model)
    if model.tokenizer.needs_languages and task.source_language:
        languages = {"src_lang": task.source_language, "tgt_lang": task.target_language}
        write_json(folder / SETTINGS, settings_of(model.tokenizer.files) | languages)


def score(model: StoredModel, folder: Path, sources: Sentences, targets: Sentences) -> list[float]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.AutoTokenizer.from_pretrained(folder)  # Only to see that it loads.
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    with torch.no_grad():
        return [
            -len(target) * theirs(input_ids=torch.tensor([source]), labels=torch.tensor([target])).loss.item()
            for source, target in zip(sources, targets, strict=True)
        ]


def decode(
    model: StoredModel, folder: Path, sources: Sentences, first: Sequence[int], max_tokens: int
) -> list[list[int]]:
    """Greedily, with the folder's banned and first tokens and none of its other rules. `first` is for lack of those."""
    import torch
    import transformers

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    kept = ("bad_words_ids", "decoder_start_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")
    settings = {name: getattr(theirs.generation_config, name) for name in kept}
    if first and not model.generation_config.forced_first:
        settings["forced_bos_token_id"] = first[0]
    lengths = {"min_length": len(first) + 2, "max_length": max_tokens + 1}
    theirs.generation_config = transformers.GenerationConfig(**lengths, **settings)
    inputs = [torch.tensor([source]) for source in sources]
    return [theirs.generate(ids, attention_mask=torch.ones_like(ids))[0, 1:].tolist() for ids in inputs]
