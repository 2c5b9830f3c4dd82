"""`burnish data show` on rows that are not for SFT."""

import json

from burnish.cli import main
from tests.tiny import turn


def show_row(row, model_dir, tmp_path, capsys):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    main(["data", "show", str(path), "--model", model_dir])
    return capsys.readouterr().out


def test_a_prompt_only_row_shows_what_the_model_reads(model_dir, tmp_path, capsys):
    output = show_row({"system": "yes", "prompt": turn("user", "hello"), "answer": "4"}, model_dir, tmp_path, capsys)
    assert "── prompt: " in output and "0 trained ──" in output
    assert "<|start|>system\nyes<|end|>\n<|start|>user\nhello<|end|>\n<|start|>assistant\n" in output


def test_an_openai_preference_row_shows_both_answers(model_dir, tmp_path, capsys):
    answers = {"preferred_output": turn("assistant", "yes"), "non_preferred_output": turn("assistant", "no")}
    output = show_row({"input": {"messages": turn("user", "hello")}, **answers}, model_dir, tmp_path, capsys)
    assert output.index("⟦yes<|end|>") < output.index("── rejected") < output.index("⟦no<|end|>")
