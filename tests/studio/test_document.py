"""The form's YAML is what `--config` reads, and loses nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burnish.data.config_file import parse_config
from burnish.studio.document import Document, to_line, to_yaml
from burnish.studio.fields import Field
from burnish.studio.redaction import redacted

TYPED = """\
# A trial
model: org/name  # under an alias
learning-rate: 1e-5

loss_type:
  - sigmoid
  - sft

# For the loader
env: {TOKENIZERS_PARALLELISM: "true"}
"""
texts = st.text(max_size=8) | st.sampled_from(["1e-5", "007", "no", "null", "a: b", "[x]", "#", "1_0", "2024-01-01"])
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=5
)
names = st.sampled_from(["a", "b", "c", "on"])


@given(st.lists(st.tuples(names, st.none() | values), max_size=6))
def test_any_edits_read_back_as_they_were_made(edits):
    document, expected = Document("# kept\n"), {}
    for name, value in edits:
        document.set(name, value)
        expected = {key: each for key, each in (expected | {name: value}).items() if each is not None}
    assert document.config == expected
    assert not expected or parse_config(document.text.encode(), "") == expected


@given(st.lists(scalars, min_size=1, max_size=3).filter(bool) | st.dictionaries(texts, values, min_size=1, max_size=3))
def test_a_field_reads_what_it_shows(value):
    document = Document()
    document.enter(Field("x", "", "", "list" if isinstance(value, list) else "mapping"), to_line(value))
    assert document.config == {"x": value}


def test_an_edit_changes_only_its_own_lines():
    document = Document(TYPED)
    document.enter(Field("model_name_or_path", "", "", aliases=("model",)), "007")
    document.enter(Field("loss_type", "", "", "list"), "ipo, sft")
    document.enter(Field("learning_rate", "", "", "number"), "")
    document.enter(Field("beta", "", "", "number"), " 2e-1")
    assert document.text == (
        '# A trial\nmodel: "007"  # under an alias\n\nloss_type: [ipo, sft]\n\n'
        '# For the loader\nenv: {TOKENIZERS_PARALLELISM: "true"}\nbeta: 0.2\n'
    )


def test_what_an_anchor_gave_to_others_stays():
    document = Document("a: &rate 0.5\nb: *rate\n")
    document.set("a", 1)
    assert document.config == {"a": 1, "b": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid YAML"),
        ("- a", "lines of"),
        ("a: !!python/name:os.system", "not valid YAML"),
        ("a: &a [*a]", "nested more than"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "up to 48,000|aliases expand",
        ),
        ("a: " + "x" * 50_000, "up to 48,000"),
    ],
    ids=lambda each: each[:12],
)
def test_unreadable_text_changes_nothing(text, message):
    document = Document(TYPED)
    with pytest.raises(ValueError, match=message):
        document.write(text)
    assert document.text == TYPED


def test_secrets_are_left_out_of_the_copy_that_is_kept():
    plain = {"pad_token": "<pad>", "max_new_tokens": 8, "stop_token": "eos", "dataset_kwargs": '{"a": 1}'}
    config = plain | {
        "hub_token": "s3cret",
        "env": {"ANY_NAME": "s3cret", "HF_TOKEN": 12345, "CUDA_VISIBLE_DEVICES": "0,1"},
        "judge_options": '{"base_url": "http://127.0.0.1:1/v1", "api_key": "s3cret", "api_key_env": "KEY"}',
        "model_init_kwargs": {"token": "s3cret"},
        "stages": [{"buffer_url": "postgresql://me:s3/cret@db/x"}, {"buffer_url": "postgresql://db/x?password=s3cret"}],
        "buffer_url": "postgresql://me@db:5432/x",
    }
    text = redacted(config)
    assert "s3" not in text and "hub_token, env.ANY_NAME" in text.splitlines()[0]
    assert parse_config(text, "") == plain | {
        "env": {"CUDA_VISIBLE_DEVICES": "0,1"},
        "judge_options": {"base_url": "http://127.0.0.1:1/v1", "api_key_env": "KEY"},
        "model_init_kwargs": {},
        "stages": [{"buffer_url": "postgresql://me@db/x"}, {"buffer_url": "postgresql://db/x?"}],
        "buffer_url": "postgresql://me@db:5432/x",
    }
    assert redacted(plain) == to_yaml(plain)
