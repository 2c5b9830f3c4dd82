import io
import json

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from burnish.cli import main
from burnish.generation.protocol import Request
from tests import tiny
from tests.cli.test_commands import history, write_rows
from tests.generation.test_engine import plain_greedy
from tests.online.runs import save_model, train
from tests.trainers import runs
from tests.trainers.runs import logged


@pytest.fixture
def flags(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("chat_prompts", 16))
    common = ["--model", save_model(tmp_path / "model"), "--dataset_name", data, "--output_dir", str(tmp_path / "out")]
    return [*common, "--max_steps=3", "--logging_steps=1", "--use_cpu", "--optim=sgd", "--learning_rate=0.05"]


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "PPO"])
def test_the_command_trains_as_python_does(method, flags, tmp_path):
    sizes = ["--response_length=12"] if method == "PPO" else ["--num_generations=4", "--max_completion_length=12"]
    main([method.lower(), *flags, *sizes, "--max_grad_norm=1e6", "--reward_funcs", "tests.online.runs.share_low"])
    expected = train(method, str(tmp_path / "model"), tmp_path)
    assert history(tmp_path / "out") == logged(expected)
    assert history(tmp_path / "out", "reward") == logged(expected, "reward")
    assert (tmp_path / "out" / "model.safetensors").exists()


@pytest.mark.parametrize(("method", "length"), [("Distillation", "max_completion_length"), ("GKD", "max_new_tokens")])
def test_the_commands_with_a_teacher_train_as_python_does(method, length, flags, tmp_path):
    rows, teacher = tiny.rows("messages" if method == "GKD" else "chat_prompts", 16), tiny.save(tmp_path / "t", seed=1)
    options = {"teacher_model_name_or_path": teacher, length: 4, "max_grad_norm": 1e6, "per_device_train_batch_size": 4}
    flags += ["--dataset_name", write_rows(tmp_path / "own.jsonl", rows)]
    main([method.lower(), *flags, *(f"--{name}={value}" for name, value in options.items())])
    assert history(tmp_path / "out") == logged(runs.train(method, str(tmp_path / "model"), rows, tmp_path, **options))


def test_rewards_by_name_with_options_from_a_file(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_rewards.py").write_text("def long(solution, **_):\n    return [len(each) for each in solution]\n")
    (tmp_path / "rows.csv").write_text("\ufeffQuestion;Solution\r\ntwo plus five;007\r\n")
    (tmp_path / "run.yaml").write_text(
        "reward_funcs: [my_rewards.long, think_format_reward, get_soft_overlong_punishment]\n"
        "reward_options:\n  get_soft_overlong_punishment: {max_completion_len: 1, soft_punish_cache: 1}\n"
        "dataset_columns: [instruction=question]\nmax_completion_length: 4\nscale_rewards: false\n"
    )
    main(["grpo", *flags, "--config", "run.yaml", "--dataset_name", "rows.csv"])
    assert history(tmp_path / "out", "reward") == [3 + 0 - 1] * 3


def test_reward_functions_get_a_files_values_with_their_types(flags, tmp_path, monkeypatch):
    from burnish.rewards import BUILT_IN

    seen = []
    monkeypatch.setitem(
        BUILT_IN, "spy", lambda prompts, nums, weight, **_: seen.append((prompts[0], nums[0], weight[0])) or weight
    )
    row = {"prompt": tiny.turn("user", "007"), "nums": [3, 4], "weight": 0.3}
    data = write_rows(tmp_path / "typed.jsonl", [row])
    evaluation = ["--eval_dataset_name", data, "--do_eval", "--max_completion_length=2"]
    main(["grpo", *flags, "--dataset_name", data, "--reward_funcs", "spy", *evaluation])
    assert seen == [tuple(row.values())] * 4


def test_ppo_takes_trls_model_paths(flags, tmp_path):
    tiny.classifier().save_pretrained(tmp_path / "judge")
    paths = ["--sft_model_path", flags[1], "--reward_model_path", str(tmp_path / "judge")]
    main(["ppo", *flags[2:], *paths, "--response_length=4"])
    assert history(tmp_path / "out", "objective/scores") == history(tmp_path / "out", "rewards/judge/mean") != []


def test_an_environment_needs_no_dataset(flags, tmp_path):
    environment = ["--environment_factory", "tests.online.test_tools:Counter", "--tools", "tests.online.test_tools.add"]
    main(["grpo", *flags[:2], *flags[4:], *environment, "--max_completion_length=4"])
    assert history(tmp_path / "out", "rewards/Counter/mean") == [0] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--reward_funcs", "acuracy"], "There is no reward `acuracy`"),
        (["--reward_funcs", "math.nothing"], "`math.nothing` cannot be imported"),
        (["--reward_funcs", "countdown_reward"], "`countdown_reward` cannot be called: missing .* 'nums'"),
        (["--reward_funcs", "get_cosine_scaled_reward"], "`reward_options` does not suit .*max_len"),
        (["--reward_options", json.dumps({"other": {}}), "--reward_funcs", "think_format_reward"], "'other'"),
        ([], "There is no reward"),
    ],
)
def test_mistakes_are_named_before_training(arguments, message, flags):
    with pytest.raises(SystemExit, match=message):
        main(["grpo", *flags, *arguments])


def chat(lines, *arguments, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(line + "\n" for line in lines)))
    main(["chat", *arguments, "--temperature=0", "--max_new_tokens=6"])
    return capsys.readouterr()


def test_chat_keeps_the_conversation_until_it_is_reset(model_dir, monkeypatch, capsys):
    from burnish.terminal import printable

    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), tiny.tokenizer()

    def answer(messages):
        ids = tokenizer.apply_chat_template(tiny.turn("system", "yes") + messages, add_generation_prompt=True)
        said = plain_greedy(model, Request(np.array(ids["input_ids"]), 6), eos_token_id=3)
        return tokenizer.decode(said, skip_special_tokens=True)

    first = answer(tiny.turn("user", "hello"))
    second = answer(tiny.turn("user", "hello") + tiny.turn("assistant", first.strip()) + tiny.turn("user", "cat"))
    lines = ["hello", "", "cat", "/reset", "hello", "/exit", "unread"]
    shown = chat(lines, model_dir, "--system", "yes", monkeypatch=monkeypatch, capsys=capsys)
    assert shown.out == printable(f"{first}\n{second}\n{first}\n")


def test_chat_forgets_what_no_longer_fits(tmp_path, monkeypatch, capsys):
    model = tiny.save(tmp_path, "gpt2", template=None, max_position_embeddings=40, n_positions=40)
    shown = chat(["the cat " * 6] * 3 + ["the cat " * 50, "hello"], model, monkeypatch=monkeypatch, capsys=capsys)
    assert "no longer fits" in shown.err and "That cannot be answered" in shown.err
    assert shown.out.count("\n") >= 4
