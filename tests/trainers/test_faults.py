"""Signals, a full disk, too little memory, and a folder that is in use."""

import resource
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from tests import tiny
from tests.trainers.runs import assert_same_run, build, logged, train, weights

RESUMABLE = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 5}


@pytest.fixture(autouse=True)
def usual_sigterm():
    """A test that has started Ray for itself leaves Ray's handler."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class AtStep(TrainerCallback):
    """Acts in the middle of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def signalling(*numbers, step=2):
    return {"callbacks": [AtStep(step, lambda: [signal.raise_signal(number) for number in numbers])]}


def names(folder):
    return sorted(each.name for each in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("numbers", "ending"),
    [
        ([signal.SIGINT], KeyboardInterrupt),
        ([signal.SIGTERM], SystemExit),
        ([signal.SIGTERM, signal.SIGTERM], SystemExit),
    ],
)
def test_a_signal_saves_the_step_and_the_run_goes_on_from_it(numbers, ending, model_dir, tmp_path):
    handlers, arguments = list(map(signal.getsignal, numbers)), ("DPO", model_dir, tiny.rows("chat_pairs"))
    with pytest.raises(ending) as raised:
        train(*arguments, tmp_path / "broken", trainer=signalling(*numbers), **RESUMABLE)
    assert raised.value.args == ((143,) if ending is SystemExit else ())
    assert names(tmp_path / "broken") == ["checkpoint-2"]
    assert list(map(signal.getsignal, numbers)) == handlers
    resumed = train(*arguments, tmp_path / "broken", resume_from_checkpoint=True, **RESUMABLE)
    assert torch.equal(weights(resumed), weights(train(*arguments, tmp_path / "whole", **RESUMABLE)))


def test_a_second_ctrl_c_stops_at_once(model_dir, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train("SFT", model_dir, tiny.rows("text"), tmp_path, trainer=signalling(signal.SIGINT, signal.SIGINT))
    assert not names(tmp_path)


def test_a_scripts_own_handler_is_left_alone(model_dir, tmp_path):
    seen = []
    usual = signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    try:
        trainer = train("SFT", model_dir, tiny.rows("text"), tmp_path, trainer=signalling(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert (seen, trainer.state.global_step) == ([signal.SIGTERM], 3)


@pytest.mark.parametrize("share_of_weights", [0.5, 1.5])  # it fails in the weights, or in the optimizer's state
def test_a_disk_that_fills_keeps_the_last_checkpoint(share_of_weights, model_dir, tmp_path):
    arguments = ("SFT", model_dir, tiny.rows("text"))
    options = RESUMABLE | {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = int(share_of_weights * Path(model_dir, "model.safetensors").stat().st_size)
    filling = AtStep(4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1])))
    with pytest.raises(OSError, match=r"(?s)checkpoint-4 could not be saved.*resume from checkpoint-2"):
        try:
            train(*arguments, tmp_path / "broken", trainer={"callbacks": [filling]}, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert names(tmp_path / "broken") == ["checkpoint-2"]
    resumed = train(*arguments, tmp_path / "broken", resume_from_checkpoint=True, **options)
    assert torch.equal(weights(resumed), weights(train(*arguments, tmp_path / "whole", **options)))


def with_room_for(trainer, tokens, when):
    """A larger pack runs out of memory in the first layer: on its way in, or after the others have their gradients."""
    failures = []

    def check_size(size):
        if size > tokens:
            failures.append(size)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def watch(module, inputs, output):
        if not trainer._scorers:  # the probe
            return
        if when == "forward":
            check_size(output.shape[1])
        elif output.requires_grad:
            output.register_hook(lambda _: check_size(output.shape[1]))

    trainer.model.model.layers[0].mlp.register_forward_hook(watch)
    return failures


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(("method", "kind"), [("SFT", "text"), ("DPO", "chat_pairs")])
def test_running_out_of_memory_shrinks_the_packs_and_changes_nothing(
    method, kind, when, model_dir, tmp_path, monkeypatch
):
    # As on a GPU, where a row's rounding does not depend on its pack, so a first margin is exactly 0.
    monkeypatch.setattr("burnish.models.tree_attention._MAX_MASK_ELEMENTS", 0)
    arguments = (method, model_dir, tiny.rows(kind), tmp_path)
    expected, sizes = build(*arguments, per_device_train_batch_size=8), []
    expected.model.model.layers[0].mlp.register_forward_hook(lambda *given: sizes.append(given[2].shape[1]))
    expected.train()
    trainer = build(*arguments, per_device_train_batch_size=8)
    failures = with_room_for(trainer, 0.45 * max(sizes), when)
    trainer.train()
    assert 1 <= len(failures) <= 2
    assert_same_run(trainer, expected)


def test_a_sequence_that_never_fits_is_an_error_with_advice(model_dir, tmp_path):
    trainer = build("SFT", model_dir, tiny.rows("text"), tmp_path)
    with_room_for(trainer, 1, "forward")
    with pytest.raises(torch.OutOfMemoryError, match=r"`max_length`.*CUDA out of memory"):
        trainer.train()


def finished(model, folder, **options):
    trainer = train("SFT", model, tiny.rows("text"), folder, save_strategy="steps", **options)
    trainer.save_model()
    return trainer


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("_burnish"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("from_its_result", [False, True])
def test_a_new_run_keeps_the_one_that_was_in_its_folder(from_its_result, model_dir, tmp_path):
    first, before = finished(model_dir, tmp_path, max_steps=3), contents(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    second = finished(tmp_path if from_its_result else model_dir, tmp_path, max_steps=2, learning_rate=0.01)
    assert contents(tmp_path / "_earlier-1") == before
    assert names(tmp_path) == ["checkpoint-2"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    for trainer, folder in ((first, tmp_path / "_earlier-1"), (second, tmp_path)):
        assert torch.equal(AutoModelForCausalLM.from_pretrained(folder).lm_head.weight, trainer.model.lm_head.weight)

    resumed = finished(model_dir, tmp_path, max_steps=3, resume_from_checkpoint=True)
    assert logged(resumed)[:2] == logged(second)
    assert [each.name for each in tmp_path.glob("_earlier-*")] == ["_earlier-1"]


def test_a_run_cannot_begin_from_a_checkpoint_that_it_would_replace(model_dir, tmp_path):
    finished(model_dir, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="Choose another `output_dir`"):
        finished(tmp_path / "checkpoint-3", tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_takes_one_run_at_a_time(model_dir, tmp_path):
    arguments = "SFT", model_dir, tiny.rows("messages"), tmp_path

    def intrude():
        with pytest.raises(ValueError, match="Another run is training in"):
            train(*arguments)

    train(*arguments, trainer={"callbacks": [AtStep(3, intrude)]}, save_strategy="steps", save_steps=1)
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert train(*arguments, resume_from_checkpoint=True, max_steps=4).state.global_step == 4
