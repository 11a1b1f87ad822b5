"""On accelerators, the window grows with the devices."""

import pytest

import transformer
from tests.support.hardware import GPU
from tests.support.runs import SOURCES, write_lines
from transformer.decoding import files, translator
from transformer.decoding.pipeline import Pipeline
from transformer.decoding.results import one_line

LINES = SOURCES[:1] * 15


@pytest.fixture
def windows(monkeypatch):
    """Records each decoded window as (lines before it, lines in it). A window has 2 lines for each device."""
    found, real = [], Pipeline.prepare

    def prepare(self, texts, lines_before):
        found.append((lines_before, len(texts)))
        return real(self, texts, lines_before)

    monkeypatch.setattr(Pipeline, "prepare", prepare)
    for module in (files, translator):
        monkeypatch.setattr(module, "WINDOW_LINES", 2)
    return found


@pytest.mark.slow
def test_a_sampled_file_resumes_on_another_number_of_gpus(cli, run_folder, tmp_path, monkeypatch, windows):
    monkeypatch.setattr("transformer.engine.device_model.hardware_of", lambda _: GPU)
    source, output = write_lines(tmp_path / "in.txt", LINES), tmp_path / "out.txt"

    def decode(devices, keep):
        windows.clear()
        write_lines(output, output.read_text("utf-8").splitlines()[:keep] if keep else [])
        files = "--model", run_folder, "--input", source, "--output", output, "--resume"
        options = "--precision", "float32", "--temperature", 3, "--batch-size", 1
        assert cli("decode", *files, *options, "--devices", devices)[0] == 0
        return output.read_text("utf-8").splitlines()

    whole = decode(devices=1, keep=0)
    assert len(set(whole)) > len(LINES) // 2
    assert decode(devices=3, keep=11) == whole
    assert windows == [(6, 6), (12, 3)]
    assert decode(devices=1, keep=11) == whole
    assert windows == [(10, 2), (12, 2), (14, 1)]

    windows.clear()
    model = transformer.load(run_folder, precision="float32", devices=3)
    assert list(map(one_line, model.translate(LINES, temperature=3, batch_size=1))) == whole
    assert windows == [(0, 6), (6, 6), (12, 3)]


def test_a_cpus_window_is_the_same_for_all_its_devices(model, windows):
    assert model.translate([""] * 3) == [""] * 3
    assert windows == [(0, 2), (2, 1)]
