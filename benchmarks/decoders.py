"""Each toolkit as a decoder of lines, text in and text out. Each is imported only in its own worker."""

import gc
import itertools
import os
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from harness import CORES, machine, peak_memory_mb, timed
from subject import Subject

import transformer

MAX_TOKENS, LENGTH_MARGIN = 256, 16
# bart-large-cnn's own settings, as each toolkit spells them. bart-base is given the same.
OUR_SUMMARY = {"min_length": 55, "max_length": 141, "no_repeat_ngram": 3, "alpha": 2.0}
CTRANSLATE2_SUMMARY = {
    "min_decoding_length": 55,
    "max_decoding_length": 140,
    "no_repeat_ngram_size": 3,
    "length_penalty": 2.0,
}
TRANSFORMERS_SUMMARY = {"min_new_tokens": 55, "max_new_tokens": 141, "no_repeat_ngram_size": 3, "length_penalty": 2.0}
NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
Output = tuple[str, int]  # The text, and its tokens with end-of-sentence.


class Pass(NamedTuple):
    texts: list[str]
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Decoder(ABC):
    def __init__(self, subject: Subject, tuned: bool) -> None:
        self.prefix, self.summarises = subject.prefix, subject.summarises
        if tuned:
            transformer.tune_process()

    @abstractmethod
    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]: ...

    def warm_up(self, lines: Sequence[str], beam: int) -> None:
        batch = 1 if self.summarises else 2
        self.decode(lines[: batch * CORES], beam, batch)

    def all_at_once(self, lines: Sequence[str], beam: int, batch: int | None) -> Pass:
        return _pass(*timed(lambda: self.decode(lines, beam, batch)))

    def one_at_a_time(self, lines: Sequence[str]) -> Pass:
        return _pass(*timed(lambda: [self.decode([line], 1, None)[0] for line in lines]))

    def from_threads(self, lines: Sequence[str], threads: int) -> Pass:
        with ThreadPoolExecutor(threads) as pool:
            return _pass(*timed(lambda: list(pool.map(lambda line: self.decode([line], 1, None)[0], lines))))


class Ours(Decoder):
    def __init__(self, subject: Subject, tuned: bool, precision: str) -> None:
        super().__init__(subject, tuned)
        self.model = transformer.load(subject.model, precision=precision)
        self.options = {"prefix": self.prefix} | (OUR_SUMMARY if self.summarises else {})

    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]:
        found = self.model.translate_detailed(lines, beam=beam, **self.options)
        return [(each.text, each.output_tokens) for each in found]

    def warm_up(self, lines: Sequence[str], beam: int) -> None:
        """The first line of the output needs both programs, in the shapes of the whole input."""
        short = {"min_length": 2, "max_length": 8} if self.summarises else {}
        next(self.model.stream(lines, beam=beam, **self.options | short))

    def description(self) -> str:
        return f"{self.model.precision}, {self.model.device_model.model_def.backend.description}"

    def source_tokens(self, lines: Sequence[str]) -> int:
        return sum(map(len, self.model.tokenizer.encode_source([self.prefix + line for line in lines])))


class CTranslate2(Decoder):
    def __init__(self, subject: Subject, tuned: bool, precision: str, folder: Path, replicas: int) -> None:
        super().__init__(subject, tuned)
        sys.modules.update(dict.fromkeys(("torch", "transformers")))  # Unneeded imports would count as its memory.
        from ctranslate2 import Translator
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.alpha = subject.alpha
        threads = {"inter_threads": replicas, "intra_threads": CORES // replicas}
        self.model = Translator(str(folder), compute_type=precision, **threads)

    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]:
        pieces = [each.tokens for each in self.tokenizer.encode_batch([self.prefix + line for line in lines])]
        settings: dict[str, Any] = {
            "max_decoding_length": output_cap(max(map(len, pieces))),
            "length_penalty": self.alpha,
        }
        if self.summarises:
            settings = CTRANSLATE2_SUMMARY | {"target_prefix": [["<s>"]] * len(pieces)}
        found = self.model.translate_batch(pieces, beam_size=beam, max_batch_size=batch or 0, **settings)
        outputs = [list(map(self.tokenizer.token_to_id, result.hypotheses[0])) for result in found]
        max_new_tokens = settings["max_decoding_length"]  # An output that is cut there has no end-of-sentence.
        return [(self.tokenizer.decode(ids).strip(), min(len(ids) + 1, max_new_tokens)) for ids in outputs]


class Transformers(Decoder):
    def __init__(self, subject: Subject, threads: int = CORES, **settings: Any) -> None:
        super().__init__(subject, tuned=True)  # PyTorch allocates anew at every step, and so gains most.
        _turn_off_telemetry()
        import torch
        from transformers import AutoTokenizer

        torch.set_num_threads(threads)
        self.tokenizer = AutoTokenizer.from_pretrained(subject.model)
        self.model = self.load(subject, threads, **settings)

    def load(self, subject: Subject, threads: int) -> Any:
        import torch
        from transformers import AutoModelForSeq2SeqLM

        return AutoModelForSeq2SeqLM.from_pretrained(subject.model, dtype=torch.float32).eval()

    def decode(self, lines: Sequence[str], beam: int, batch: int | None) -> list[Output]:
        tokenizer, found = self.tokenizer, {}
        order = sorted(range(len(lines)), key=lambda index: len(tokenizer.tokenize(lines[index])))
        search = {"num_beams": beam, "early_stopping": True} if beam > 1 else {"num_beams": 1}
        for start in range(0, len(order), batch or 1):
            chosen = order[start : start + (batch or 1)]
            inputs = tokenizer([self.prefix + lines[index] for index in chosen], padding=True, return_tensors="pt")
            settings = (
                TRANSFORMERS_SUMMARY if self.summarises else {"max_new_tokens": output_cap(inputs.input_ids.shape[1])}
            )
            max_new_tokens = settings["max_new_tokens"]
            outputs = self.model.generate(**inputs, **settings, **search)[:, 1:].tolist()
            for index, ids in zip(chosen, outputs, strict=True):
                length = sum(1 for _ in itertools.takewhile(lambda token: token != tokenizer.eos_token_id, ids))
                found[index] = tokenizer.decode(ids, skip_special_tokens=True).strip(), min(length + 1, max_new_tokens)
        return [found[index] for index in range(len(lines))]


class OpenVino(Transformers):
    """int8 weights. With activations in f32, it quantises them at each matmul. Otherwise it may use bfloat16."""

    def load(self, subject: Subject, threads: int, *, folder: Path, **hints: str) -> Any:
        from optimum.intel import OVModelForSeq2SeqLM

        # Replicas that pinned their threads would all choose the first core.
        config = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": threads == CORES, "CACHE_DIR": ""}
        return OVModelForSeq2SeqLM.from_pretrained(folder, ov_config=config | {"PERFORMANCE_HINT": "LATENCY"} | hints)


class OnnxRuntime(Transformers):
    """int8 weights, and activations that are quantised at each matmul."""

    def load(self, subject: Subject, threads: int, *, folder: Path) -> Any:
        from onnxruntime import SessionOptions
        from optimum.onnxruntime import ORTModelForSeq2SeqLM

        options = SessionOptions()
        options.intra_op_num_threads = threads
        # Each of the three graphs has its own threads, which would spin while another graph or PyTorch works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return ORTModelForSeq2SeqLM.from_pretrained(folder, session_options=options, use_merged=False)


def loading_peaks(subject: Subject, tuned: bool, precision: str) -> dict[str, Any]:
    """In a process of its own. Resident memory includes the pages of mapped files."""
    from transformer.model.network import count_params, param_shapes

    seconds, ours = timed(lambda: Ours(subject, tuned, precision))
    loaded = peak_memory_mb()
    ours.model.translate(subject.sources(1), **ours.options)
    weights = 4 * count_params(param_shapes(ours.model.config)) / 2**20
    return {"setting": ours.description(), "seconds": seconds, "loaded_mb": loaded, "float32_weights_mb": weights}


def convert_for_ctranslate2(subject: Subject, folder: Path) -> dict[str, Any]:
    if subject.is_run:
        from transformer.interop.export import export_model
        from transformer.loading import read_model

        export_model(read_model(subject.model), "ctranslate2", folder)
    else:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(subject.model, copy_files=["tokenizer.json"]).convert(str(folder))
    return {}


def convert_for_openvino(subject: Subject, folder: Path) -> dict[str, Any]:
    _turn_off_telemetry()
    from optimum.intel import OVModelForSeq2SeqLM, OVWeightQuantizationConfig

    int8 = OVWeightQuantizationConfig(bits=8)
    model = OVModelForSeq2SeqLM.from_pretrained(subject.model, export=True, quantization_config=int8, compile=False)
    model.save_pretrained(folder)
    return {}


def convert_for_onnxruntime(subject: Subject, folder: Path) -> dict[str, Any]:
    """Export the model, fuse its operations, and quantise it."""
    _turn_off_telemetry()
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTOptimizer
    from optimum.onnxruntime.configuration import AutoOptimizationConfig

    model = ORTModelForSeq2SeqLM.from_pretrained(subject.model, export=True, use_merged=False)
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    # Without VNNI, sums of 8-bit products can saturate, so the weights get 7 bits.
    reduce_range = "avx512_vnni" not in machine()["features"]
    # Types can't be inferred through fused operations, and optimum's own quantiser can't be given a default.
    types = {"DefaultTensorType": TensorProto.FLOAT}
    with tempfile.TemporaryDirectory() as exported, tempfile.TemporaryDirectory() as fused:
        model.save_pretrained(exported)
        del model  # Its sessions hold so much memory that a large model couldn't be optimised beside them.
        gc.collect()
        graphs = [graph.name for graph in Path(exported).glob("*.onnx")]
        ORTOptimizer.from_pretrained(exported, graphs).optimize(AutoOptimizationConfig.O2(), fused, file_suffix="")
        for graph in sorted(Path(fused).glob("*.onnx")):
            quantize_dynamic(
                graph, folder / graph.name, per_channel=True, reduce_range=reduce_range, extra_options=types
            )
    return {}


def _turn_off_telemetry() -> None:
    """OpenVINO, NNCF and ONNX Runtime report their use unless this comes before their first import."""
    os.environ.update(NO_TELEMETRY)
    sys.modules["openvino_telemetry"] = None  # Older releases have no variable for it, but all go on without it.


def output_cap(longest_source: int) -> int:
    """About ours. With more, one output that loops would keep a peer's nearly empty batch going."""
    return min(2 * longest_source + LENGTH_MARGIN, MAX_TOKENS)


def _pass(seconds: float, outputs: list[Output]) -> Pass:
    return Pass([text for text, _ in outputs], sum(tokens for _, tokens in outputs), seconds)
