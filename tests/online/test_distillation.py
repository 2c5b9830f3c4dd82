import importlib

import pytest
import torch
from datasets import Dataset

from burnish.data.packer import Budget
from burnish.data.rows import DataError
from burnish.experimental import distillation, gkd
from burnish.models import head
from burnish.models.head import Needs
from burnish.models.scorer import Scorer
from burnish.models.teaching import TaughtSample, TaughtScorer
from tests import tiny
from tests.models import families
from tests.online.runs import record_episodes, replay_in_trl, save_model
from tests.ops.test_divergence import plain
from tests.trainers import runs
from tests.trainers.runs import assert_same_run, logged
from tests.trainers.test_against_trl import fixed_later, trl


@pytest.fixture(scope="module")
def teacher_dir(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), "qwen2", seed=5, hidden_size=48)


def build(method, student, teacher, rows, tmp_path, library=None, trainer=None, **options):
    own = gkd if method == "GKD" else distillation
    if library is not None:
        library = importlib.import_module("trl.experimental.gkd") if method == "GKD" else library
    options |= {"max_new_tokens" if method == "GKD" else "max_completion_length": 10}
    arguments = {"teacher_model": teacher, "processing_class": tiny.tokenizer(), **(trainer or {})}
    return runs.build(method, student, rows, tmp_path, library or own, arguments, **options)


@pytest.mark.parametrize(
    ("student", "teacher"),
    [("grouped heads", "capped scores and logits"), ("divided logits", "ALiBi"), ("recurrent", "biased head")],
)
def test_scores_and_gradients_equal_whole_logits(student, teacher, monkeypatch):
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 16 * tiny.VOCABULARY)
    student, teachers = families.build(student), [families.build(teacher), tiny.model(seed=3).eval()]
    # The first and last are equal but for their teachers.
    samples = [TaughtSample(s.input_ids, s.labels, None, at % 4 // 2) for at, s in enumerate(tiny.branching_samples())]

    def logits(model, sample):
        return model(torch.from_numpy(sample.input_ids)[None], use_cache=False).logits[0, sample.predicting] / 0.7

    expected = torch.cat([plain(logits(student, s), logits(teachers[s.teacher], s).detach(), 0.3) for s in samples])
    expected.sum().backward()
    gradient, budget = tiny.take_gradient(student), Budget(999, 999, 999)
    scorer = TaughtScorer(student, budget, teachers=[Scorer(each, budget) for each in teachers], beta=0.3)
    with scorer.forward(samples, Needs(temperature=0.7)) as scores:
        scores.values[:, 0].sum().backward()
    torch.testing.assert_close(scores.values[:, 0], expected, atol=1e-5, rtol=1e-3)
    assert tiny.relative_error(tiny.take_gradient(student), gradient) < 1e-4


@fixed_later
@pytest.mark.parametrize(
    "options",
    [{}, {"beta": 0.0, "temperature": 0.7}, {"beta": 0.4, "gradient_accumulation_steps": 2}, {"several": True}],
    ids=str,
)
def test_distillation_equals_trl(options, policy_dir, teacher_dir, tmp_path):
    rows, teacher, options = tiny.rows("chat_prompts", 16), teacher_dir, dict(options)
    if options.pop("several", False):
        rows = [row | {"teacher_id": "ab"[at % 2]} for at, row in enumerate(rows)]
        teacher = {"a": teacher_dir, "b": save_model(tmp_path / "other", seed=7)}
        options["per_device_train_batch_size"] = 8
    ours, theirs = (build("Distillation", policy_dir, teacher, rows, tmp_path, each, **options) for each in (None, trl))
    batches = record_episodes(ours)
    ours.train()
    replay_in_trl(theirs, batches)
    theirs.train()
    for own, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        if "num_tokens" not in other:
            own.pop("num_tokens", None)
    # Completions of one length fall into micro-batches by chance, and `entropy` is a mean of their means.
    assert_same_run(ours, theirs, ignoring=["step_time", *["entropy"] * ("gradient_accumulation_steps" in options)])


@fixed_later
@pytest.mark.parametrize(
    "options",
    [
        {"lmbda": 0.0, "beta": 0.0},
        {"lmbda": 0.0, "max_length": 30},
        {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2},
        {"seq_kd": True, "beta": 1.0, "max_steps": 4},
    ],
    ids=str,
)
def test_gkd_equals_trl(options, policy_dir, teacher_dir, tmp_path):
    rows, said = tiny.rows("messages"), {}
    evaluation = {"trainer": {"eval_dataset": Dataset.from_list(rows[:5])}, "eval_strategy": "epoch"}
    ours = build("GKD", policy_dir, teacher_dir, rows, tmp_path, **evaluation, **options)
    for on_policy, generator in ours._generators.items():

        def recording(requests, generate=generator.generate, on_policy=on_policy):
            completions = generate(requests)
            said.setdefault(on_policy, []).extend(each.ids for each in completions)
            return completions

        generator.generate = recording
    ours.train()
    assert set(said) == set(ours._generators)

    theirs = build("GKD", policy_dir, teacher_dir, rows, tmp_path, trl, **evaluation, **options)
    for on_policy, model in ((True, theirs.model), (False, theirs.teacher_model)):

        def replaying(input_ids, on_policy=on_policy, **_):
            answers = [torch.from_numpy(said[on_policy].pop(0)) for _ in input_ids]
            sequences = torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(answers, batch_first=True)], dim=1)
            return type("Output", (), {"sequences": sequences})

        model.generate = replaying
    theirs.train()
    assert_same_run(ours, theirs, ignoring=["entropy", "num_tokens"])


def test_off_policy_distillation_equals_gkd_on_the_same_rows(policy_dir, teacher_dir, tmp_path):
    options = {"lmbda": 0.0, "beta": 0.3, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    both = [
        build(m, policy_dir, teacher_dir, tiny.rows("messages"), tmp_path, **options) for m in ("Distillation", "GKD")
    ]
    for trainer in both:
        trainer.train()
    assert_same_run(*both, metrics=False)
    assert logged(both[0], "num_tokens") == logged(both[1], "num_tokens")


@pytest.mark.parametrize("method", ["Distillation", "GKD"])
def test_a_resumed_run_equals_an_unbroken_one(method, policy_dir, teacher_dir, tmp_path):
    options = {
        "lmbda": 0.5,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    whole, resumed = (build(method, policy_dir, teacher_dir, tiny.rows("messages"), tmp_path, **options) for _ in "ab")
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_same_run(resumed, whole, metrics=False)


def test_gkd_gives_compute_metrics_the_logits(policy_dir, teacher_dir, tmp_path):
    rows = Dataset.from_list(tiny.rows("chat_completion", 4))
    metrics = {"compute_metrics": lambda each: {"width": each.predictions.shape[-1]}}
    found, expected = (
        build("GKD", policy_dir, teacher_dir, rows, tmp_path, trainer=each).evaluate(rows) for each in (metrics, {})
    )
    assert found["eval_width"] == tiny.VOCABULARY
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"])


def test_bad_teachers_and_rows_are_refused(policy_dir, teacher_dir, tmp_path):
    prompts = tiny.rows("chat_prompts")
    other_tokens = tiny.save(tmp_path / "other")
    tiny.tokenizer(metaspace=True).save_pretrained(other_tokens)
    for teacher, message in (
        (None, "There is no teacher"),
        (tiny.model(vocab_size=400), "has 400 tokens, but the student's has 384"),
        (other_tokens, "numbers its tokens differently"),
        ({"a": teacher_dir}, "train_dataset, row 0: its `teacher_id` is None, but must be one of: a"),
    ):
        with pytest.raises(ValueError, match=message):
            build("Distillation", policy_dir, teacher, prompts, tmp_path)
    with pytest.raises(DataError, match=r"train_dataset.*`completion`"):
        build("Distillation", policy_dir, teacher_dir, prompts, tmp_path, lmbda=0.5)


def test_half_precision_and_an_adapter_stay_near_full_precision(policy_dir, teacher_dir, tmp_path):
    adapter = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")
    options = {"lmbda": 0.0, "max_steps": 1, "trainer": {"peft_config": adapter}}
    results = []
    for bf16 in (False, True):
        trainer = build("GKD", policy_dir, teacher_dir, tiny.rows("messages"), tmp_path, bf16=bf16, **options)
        trainer.train()
        results.append(logged(trainer) + logged(trainer, "grad_norm"))
    assert results[1] == pytest.approx(results[0], rel=0.05)
    assert results[1] != results[0]
