"""Flan-T5 learns from an Alpaca-style file, is scored, and answers JSON Lines, with the commands alone."""

import json

import pytest

from tests.support.runs import write_lines

# These records are model-written.
RECORDS = [
    {"id": "a1", "instruction": "List two fruits.", "input": "", "output": "apple\npear"},
    {"id": "b2", "instruction": "List two pets.", "input": "", "output": "cat\ndog"},
    {"id": "c3", "instruction": "Sort these words.", "input": "red\nblue", "output": "blue\nred"},
    {"id": "d4", "instruction": "Sort these words.", "input": "tea\nmilk", "output": "milk\ntea"},
]


@pytest.mark.peers
def test_flan_t5_is_fine_tuned_on_instructions_with_line_breaks(cli, tmp_path):
    data, run, answers = tmp_path / "alpaca.json", tmp_path / "run", tmp_path / "answers.jsonl"
    data.write_text(json.dumps(RECORDS, indent=2))
    brief = "--steps", 24, "--valid-every", 24, "--batch-tokens", 16, "--lora-rank", 8, "--devices", 1
    status, _, stderr = cli(
        "train", "--init-from", "google/flan-t5-small", "--train", data, "--valid", data, "--out", run, *brief
    )
    assert status == 0, stderr
    assert "Task: generate" in stderr and "ROUGE-L" in stderr and "lose" not in stderr

    model = "--model", run, "--devices", 1
    questions = [{name: text for name, text in record.items() if name != "output"} for record in RECORDS]
    asked = write_lines(tmp_path / "questions.jsonl", map(json.dumps, questions))
    assert cli("decode", *model, "--input", asked, "--output", answers)[0] == 0
    expected = [
        each | {"translation": record["output"], "flags": []} for each, record in zip(questions, RECORDS, strict=True)
    ]
    assert list(map(json.loads, answers.read_text().splitlines())) == expected

    for arguments in ((*model, "--input", data), ("--hypotheses", answers, "--reference", data, "--task", "generate")):
        scores = json.loads(cli("evaluate", *arguments, "--json")[1])
        assert [scores[key] for key in ("rouge1", "rouge2", "rougeL", "exact")] == [100] * 4
