"""TRL's script helpers."""

from dataclasses import asdict, dataclass

import pytest
from transformers import AutoTokenizer, HfArgumentParser

import burnish
from tests import tiny
from tests.cli.test_commands import write_rows


@dataclass
class Own:
    task: str
    rate: float = 0.5


def test_flags_and_a_file_parse_as_in_trl(tmp_path):
    trl = pytest.importorskip("trl")
    pytest.importorskip("peft")
    (tmp_path / "run.yaml").write_text("task: sums\nlora_r: 4\ndataset_name: rows\nother: 1\nuse_peft: true\n")
    flags = [
        "--config",
        str(tmp_path / "run.yaml"),
        "--lora_r",
        "8",
        "--lora_target_modules",
        "all-linear",
        "--more",
        "2",
    ]

    def parsed(library):
        parser = library.TrlParser((Own, library.ScriptArguments, library.ModelConfig))
        own, script, model, rest = parser.parse_args_and_config(flags, return_remaining_strings=True)
        return own, asdict(script), library.get_peft_config(model), library.get_quantization_config(model), rest

    assert parsed(burnish) == parsed(trl)


@pytest.mark.parametrize(("flags", "message"), [([], "`--task` is required"), (["--task=a", "--rat=1"], "`--rate`")])
def test_mistakes_are_named(flags, message):
    with pytest.raises(ValueError, match=message):
        burnish.TrlParser(Own).parse_args_and_config(flags)


def test_a_mixture_of_files_has_plain_rows_in_its_proportions(tmp_path):
    few, many = tiny.rows("messages", 4), tiny.rows("messages", 30, seed=1)
    entries = [
        {"path": write_rows(tmp_path / "few.jsonl", few), "fraction": 1},
        {"path": write_rows(tmp_path / "many.jsonl", many), "fraction": 2},
    ]
    assert burnish.get_dataset(burnish.DatasetMixtureConfig(entries))["train"].to_list() == few + many[:8]
    splits = burnish.get_dataset(burnish.DatasetMixtureConfig(entries, test_split_size=0.25))
    assert splits.num_rows == {"train": 9, "test": 3}


def test_a_cloned_template_brings_its_tokens(tmp_path):
    donor = tiny.tokenizer("{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}")
    donor.add_special_tokens({"eos_token": "<|stop|>", "additional_special_tokens": [f"<{n}>" for n in range(99)]})
    donor.save_pretrained(tmp_path)
    model, tokenizer, added = burnish.clone_chat_template(tiny.model(), tiny.tokenizer(), str(tmp_path))
    ids = tokenizer.apply_chat_template(tiny.turn("user", "yes"))["input_ids"]
    assert ids[-1] == model.generation_config.eos_token_id == tokenizer.eos_token_id and ids[-1] in added
    assert len(tokenizer) == len(AutoTokenizer.from_pretrained(tmp_path)) <= model.config.vocab_size
    assert model.config.vocab_size % 64 == 0


@pytest.mark.parametrize("others", [(), (burnish.SFTConfig,)], ids=["alone", "beside a trainer's"])
def test_the_models_options_know_trust_remote_code(others):
    parser = burnish.TrlParser((burnish.ModelConfig, *others))
    trusted = [parser.parse_args_and_config(flags)[0].trust_remote_code for flags in ([], ["--trust_remote_code"])]
    assert trusted == [False, True]


def test_a_refused_flag_has_its_reason():
    with pytest.raises(ValueError, match="`--batch_size` cannot be set, as it follows from"):
        burnish.TrlParser(burnish.PPOConfig).parse_args_and_config(["--batch_size=4"])


@pytest.mark.parametrize("name", [name for name in burnish.__all__ if name.endswith("Config")])
def test_transformers_own_parser_takes_every_config(name):
    assert "%%" not in HfArgumentParser(getattr(burnish, name)).format_help()
