import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset

import burnish
from burnish.cli import main
from burnish.data.packer import Budget
from burnish.data.prompts import PromptEncoder, example_with_image
from burnish.data.rows import DataError
from burnish.data.sample import Sample
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Request, Sampling
from burnish.models.head import Needs
from burnish.models.layout import Layout
from burnish.models.scorer import Scorer
from burnish.trainers.setup import input_limits
from tests import pictures, tiny
from tests.cli.test_commands import history, write_rows
from tests.online import runs as online
from tests.online import test_against_trl as online_against_trl
from tests.trainers.runs import assert_same_run, build, logged, train
from tests.trainers.test_against_trl import compare, fixed_later

FAMILIES = ["llava", "gemma3"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: pictures.save(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor, limits = transformers.AutoProcessor.from_pretrained(folder), input_limits(model)
    return model, processor, PromptEncoder(processing_class=processor, **limits), example_with_image(processor, limits)


def plain_inputs(processor, row):
    messages = burnish.prepare_multimodal_messages(row["prompt"], row.get("images"))
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[text], images=row.get("images") and [row["images"]], return_tensors="pt")


def prompts():
    """Some have the same tokens and other images, one is there twice, and one has no image."""
    rows = pictures.rows("chat_prompts")
    return [*rows, rows[0], {"prompt": rows[0]["prompt"]}]


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_equal_plain_rows(family, folders):
    model, processor, encoder, example = load(folders[family])
    samples, expected = [], []
    for row in prompts():
        _, ids, images = encoder.encode(row)
        inputs = plain_inputs(processor, row)
        assert ids.tolist() == inputs["input_ids"][0].tolist()
        samples.append(Sample(ids, ids, images))
        expected.append(model(**inputs).logits[0, :-1].log_softmax(-1)[np.arange(len(ids) - 1), ids[1:]])
    torch.cat(expected).sum().backward()
    gradient = tiny.take_gradient(model)

    scorer = Scorer(model, Budget(999, 999, 999), pictured=example)
    assert scorer.uses_tree == (family == "llava")
    with scorer.forward(samples, Needs()) as scores:
        scores.tokens.logps.sum().backward()
    torch.testing.assert_close(scores.tokens.logps, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert tiny.relative_error(tiny.take_gradient(model), gradient) < 1e-4


def test_only_equal_images_are_shared(folders):
    encoder, prompt = load(folders["llava"])[2], tiny.turn("user", "the cat")
    _, ids, images = zip(
        *(encoder.encode({"prompt": prompt, "image": pictures.image(n)}) for n in (0, 1, 0)), strict=True
    )
    layout = Layout.tree(ids, torch.device("cpu"), images)
    assert ids[0].tolist() == ids[1].tolist()
    assert len(layout.inputs["pixel_values"]) == 2
    assert layout.paths[0].tolist() == layout.paths[2].tolist()
    assert len(np.intersect1d(*layout.paths[:2])) == images[0].start


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_equals_generate(family, folders):
    model, processor, encoder, example = load(folders[family])
    generator = BuiltInGenerator(model, pictured=example)
    requests = [Request(ids, 6, Sampling(0), images=images) for _, ids, images in map(encoder.encode, prompts())]
    with generator.session():
        # The second batch finds the first's prefixes in the cache.
        found = [each.ids.tolist() for part in (requests[:3], requests[3:]) for each in generator.generate(part)]
    greedy = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert found == [model.generate(**plain_inputs(processor, row), **greedy)[0, -6:].tolist() for row in prompts()]


@fixed_later
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("method", "kind"), [("SFT", "messages"), ("SFT", "chat_completion"), ("DPO", "chat_pairs")])
def test_offline_training_equals_trl(method, kind, family, folders, tmp_path):
    compare(method, folders[family], pictures.rows(kind), tmp_path, max_length=None, max_steps=2)


@fixed_later
def test_grpo_equals_trl(folders, tmp_path):
    options = {"rows": pictures.rows("chat_prompts"), "beta": 0.1, "num_iterations": 2}
    online_against_trl.compare("GRPO", folders["llava"], tmp_path, **options)


def test_waiting_rollouts_keep_their_images(folders, tmp_path):
    options = {"rows": pictures.rows("chat_prompts"), "num_iterations": 3, "save_strategy": "steps", "save_steps": 1}
    whole = online.train("GRPO", folders["gemma3"], tmp_path, **options)
    resumed = online.train(
        "GRPO", folders["gemma3"], tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **options
    )
    assert_same_run(resumed, whole, metrics=False)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "checkpoint-3").image_processor


def test_every_way_to_give_an_image(folders, tmp_path):
    path, answer = str(tmp_path / "cat.png"), tiny.turn("assistant", "yes")
    pictures.image(0).save(path)
    text = {"type": "text", "text": "a cat"}
    rows = [
        {"messages": tiny.turn("user", "a cat") + answer, "image": pictures.image(0)},
        {"messages": tiny.turn("user", "<image>a cat") + answer, "images": [path]},
        {"messages": tiny.turn("user", [{"type": "image"}, text]) + answer, "image": path},
        {"messages": tiny.turn("user", [{"type": "image", "path": path}, text]) + answer},
        {"conversations": [{"from": "human", "value": "<image>a cat"}, {"from": "gpt", "value": "yes"}], "image": path},
    ]
    datasets = [Dataset.from_list([row], on_mixed_types="use_json") for row in rows]
    datasets.append(datasets[0].to_iterable_dataset())
    losses = [logged(train("SFT", folders["llava"], each, tmp_path, max_steps=1)) for each in datasets]
    assert losses == [losses[0]] * len(datasets)


def test_a_custom_loss_gets_the_pixels(folders, tmp_path):
    class Own(burnish.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    arguments = ("SFT", folders["gemma3"], pictures.rows("chat_completion"), tmp_path)
    assert_same_run(train(*arguments, trainer_class=Own), train(*arguments), metrics=False)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"image": "missing.png"}, {}, "row 9: its image cannot be read.*missing.png"),
        ({"image": "https://example.invalid/cat.png"}, {}, "row 9: its image is the address"),
        ({"prompt": tiny.turn("user", "<image><image>")}, {}, "row 9: it has 1 images, but its text has 2"),
        ({}, {"max_length": 10}, "row 0: `max_length` would cut into its images"),
        ({}, {"packing": True}, "cannot be packed"),
    ],
)
def test_bad_rows_are_refused_before_training(change, options, message, folders, tmp_path):
    pictures.image(0).save(tmp_path / "cat.png")
    row = {
        "prompt": tiny.turn("user", "a"),
        "completion": tiny.turn("assistant", "b"),
        "image": str(tmp_path / "cat.png"),
    }
    with pytest.raises(ValueError, match=message):
        build("SFT", folders["llava"], [row] * 9 + [row | change], tmp_path, **options)


def test_a_pair_cannot_differ_in_its_images(folders, tmp_path):
    sides = {side: tiny.turn("user", [{"type": "image", "path": f"{side}.png"}]) for side in ("chosen", "rejected")}
    row = {side: turns + tiny.turn("assistant", [{"type": "text", "text": side}]) for side, turns in sides.items()}
    with pytest.raises(DataError, match="row 0: `chosen` and `rejected` must have the same images"):
        build("DPO", folders["llava"], [row], tmp_path)


def test_a_text_model_refuses_images(model_dir, tmp_path):
    with pytest.raises(DataError, match="row 0: it has images, which need a vision-language model"):
        build("SFT", model_dir, pictures.rows("messages"), tmp_path)


def test_the_commands_take_a_file_of_rows_with_images(folders, tmp_path, capsys):
    for number in range(2):
        pictures.image(number).save(tmp_path / f"{number}.png")
    contents = [[{"type": "image", "path": str(tmp_path / f"{number}.png")}] for number in range(2)]
    rows = [{"prompt": tiny.turn("user", content), "completion": tiny.turn("assistant", "yes")} for content in contents]
    options = ["--model", folders["llava"], "--dataset_name", write_rows(tmp_path / "rows.jsonl", rows)]
    main(["data", "show", *options])
    assert "<image>" * 16 + "<|end|>" in capsys.readouterr().out
    main(["sft", *options, "--max_steps=1", "--logging_steps=1", "--output_dir", str(tmp_path / "out")])
    expected = train("SFT", folders["llava"], Dataset.from_list(rows, on_mixed_types="use_json"), tmp_path, max_steps=1)
    assert history(tmp_path / "out") == pytest.approx(logged(expected))
