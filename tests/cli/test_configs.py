"""YAML as people write it, and the mixtures that it names."""

import pytest
from datasets import Dataset

from burnish.cli.arguments import DataArguments, ModelConfig
from burnish.cli.scripts import get_peft_config
from burnish.cli.sources import load_splits
from burnish.cli.train import parse
from burnish.curate.options import FileOptions, ModelOptions
from burnish.data.config_file import parse_config, read_config
from burnish.data.feedback import RewardEncoder
from burnish.data.files import read_file
from burnish.data.preference import PreferenceEncoder
from burnish.data.prepare import check_rows
from burnish.data.rows import DataError, plain_row
from burnish.data.settings import converted
from tests.curate.helpers import assert_peak_memory, write
from tests.tiny import turn


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("a: 1e-5", 0.00001),
        ("a: .5E3", 500.0),
        ("a: '1e-5'", "1e-5"),
        ("a: 1_000", 1000),
        ("a: 010", "010"),
        ("a: 1:30", "1:30"),
        ("a: 2024-01-01", "2024-01-01"),
        ("a: yes\na: yes", True),
        ("run_name: 1.10", "1.10"),
        ("run-name: no", "no"),
        ("output_dir: 2024_01_01", "2024_01_01"),
        ("model_revision: 1234e56", "1234e56"),
        ("env: {A: true, B: 3.10, C: 7}", {"A": "true", "B": "3.10", "C": 7}),
        ("a: [&b {c: 1}, {<<: *b, c: 2}]", [{"c": 1}, {"c": 2}]),
    ],
)
def test_a_value_is_what_its_writer_meant(line, value):
    assert list(parse_config(f"\ufeff{line}\r\n".encode(), "a.yaml").values()) == [value]


def make_alias_chain(first, template, level_count=9, fan_out=9):
    """Each level refers `fan_out` times to the one before it."""
    aliases = (",".join([f"*a{level}"] * fan_out) for level in range(level_count))
    levels = (f"a{level}: &a{level} {template.format(names)}\n" for level, names in enumerate(aliases, 1))
    return f"a0: &a0 {first}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_alias_chain("[x]", "[{}]"), "in line 7, its aliases expand to more than 262,144 characters"),
        (make_alias_chain("[]", "[{}]") + "*a9 : 1", "its aliases expand"),
        (make_alias_chain("{x: 1}", "{{<<: [{}]}}"), "its aliases expand"),
        (make_alias_chain("x" * 5000, "[{}]", level_count=2), "its aliases expand"),
        (make_alias_chain("[x]", "[{}]", level_count=200, fan_out=1), "in line 101, it is nested more than 100 deep"),
        ("a: &a [*a]", r"the alias `\*a` is inside its own anchor"),
        (None, "the limit is 262,144 bytes"),
    ],
    ids=["lists", "key", "merges", "strings", "depth", "cycle", "200 MB line"],
)
def test_oversized_config_is_rejected_in_bounded_memory(tmp_path, text, message):
    with (tmp_path / "a.yaml").open("w") as file:
        file.write(text) if text else file.truncate(200 * 10**6)
    with assert_peak_memory(max_megabytes=2), pytest.raises(ValueError, match=f"a.yaml is too large.*{message}"):
        read_config(tmp_path / "a.yaml")


def parsed(tmp_path, text, command="sft"):
    path = tmp_path / "a.yaml"
    path.write_bytes(b"model_name_or_path: m\n" + (text if isinstance(text, bytes) else text.encode()))
    return parse(command, ["--config", str(path)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_steps: 1\nmax-steps: 2", "in line 3, `max-steps` is set twice, first in line 2"),
        ("env:\n\tA: b", "in line 3, a tab stands where spaces must"),
        ("seed:\xa01\nmax_steps: 1", "no-break spaces"),
        ("run_name: é".encode("cp1252"), "not UTF-8"),
        ("dataset_name: [a.csv, b.csv]", "`dataset_name` takes one value"),
        ("datasets: {path: a.csv}", "`datasets` takes a list"),
        ("lr: 1", "Did you mean `learning_rate`"),
        ("num_processes: two", "invalid int value: 'two'"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        parsed(tmp_path, text)


def test_null_no_and_mappings_reach_their_options(tmp_path):
    text = "max_completion_length: null\nresume_from_checkpoint: false\nseed: 010\ndataset_columns: {prompt: q}"
    given, launcher = parsed(tmp_path, text + "\nmixed_precision: no", "grpo")
    assert (given.max_completion_length, given.resume_from_checkpoint, given.seed) == (None, "False", 10)
    assert (given.dataset_columns, launcher.mixed_precision) == (["prompt=q"], "no")


def test_lora_targets_may_have_commas():
    pytest.importorskip("peft")
    config = get_peft_config(ModelConfig(use_peft=True, lora_target_modules=["q_proj, v_proj"]))
    assert config.target_modules == {"q_proj", "v_proj"}


def test_a_file_mixes_with_a_dataset_of_other_types(tmp_path):
    rows = [{"prompt": turn("user", "a"), "label": True}, {"prompt": turn("user", "b"), "label": False}]
    Dataset.from_list(rows[1:]).save_to_disk(tmp_path / "saved")
    (tmp_path / "c.csv").write_text("prompt,label\n007,yes\n")
    paths = [write(tmp_path / "a.jsonl", rows[:1]), tmp_path / "saved", tmp_path / "c.csv"]
    mixed, _ = load_splits(DataArguments(datasets=list(map(str, paths))), evaluates=False)
    mixed = mixed.select_columns(["prompt", "label"])
    assert [plain_row(row, mixed.features) for row in mixed] == [*rows, {"prompt": "007", "label": "yes"}]
    with pytest.raises(ValueError, match="`fraction` takes a number, not '50%'"):
        load_splits(DataArguments(datasets=[{"path": "a.csv", "fraction": "50%"}]), evaluates=False)


@pytest.mark.parametrize("kind", [PreferenceEncoder, RewardEncoder])
def test_no_pair_loses_its_prompt_unnoticed(kind, tokenizer, tmp_path):
    def check(*rows):
        check_rows(read_file(write(tmp_path / "a.jsonl", rows)), "pairs", encoder=kind(processing_class=tokenizer))

    bare, asked = {"chosen": "yes", "rejected": "no"}, turn("user", 'Is it "blue"?')
    check(bare)
    check({"question": 'Is it "blue"?'} | {side: asked + turn("assistant", text) for side, text in bare.items()})
    with pytest.raises(DataError, match="line 3: `prompt` is missing"):
        check({"prompt": "Is it?"} | bare, {"chosen": "Sky is blue", "rejected": "Sky is red"}, bare)
    with pytest.raises(DataError, match="its prompt seems to be in `Question`"):
        check({"Question": "Is it?"} | bare)


def test_pairs_in_a_flag_are_typed_unless_they_are_declared_as_text():
    pairs = ["g=1", "on=False", "id=007", "word=left"]
    assert converted({"request_options": pairs}, ModelOptions) == {
        "request_options": {"g": 1, "on": False, "id": "007", "word": "left"}
    }
    assert converted({"dataset_columns": ["a=1"]}, FileOptions) == {"dataset_columns": {"a": "1"}}
