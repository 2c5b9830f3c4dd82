"""Run Burnish's commands on the tiny model, each in a process of its own."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from burnish.signals import exiting_on_sigterm
from burnish.workflows.game_process import GameProcess
from tests import tiny
from tests.online.runs import save_model

# Each command is forked from a process that has imported these, so that its time goes to training and saving.
_IMPORTED = [
    *("tests.online.runs", "burnish.cli.train", "burnish.cli.stages", "burnish.cluster.run", "peft", "deepspeed"),
    *("burnish.control.catalogue", "matplotlib.backends.backend_agg", "transformers.models.llama.modeling_llama"),
]
_REWARD = "--reward_funcs tests.online.runs.share_low"
_GROUPS = f"{_REWARD} --num_generations 2 --max_completion_length 6"
_TEACHER = "--teacher_model_name_or_path {scratch}/teacher"
# The command, and the layout of its rows.
TRAINERS = {
    "sft": ("sft --use_peft --lora_dropout 0.1", "messages"),
    "dpo": ("dpo --sync_ref_model --ref_model_sync_steps 3", "chat_pairs"),
    "kto": ("kto", "chat_labelled"),
    "bco": ("bco", "chat_labelled"),
    "orpo": ("orpo", "chat_pairs"),
    "cpo": ("cpo", "chat_pairs"),
    "reward": ("reward", "chat_pairs"),
    "prm": ("prm", "steps"),
    "grpo": (f"grpo {_GROUPS} --num_iterations 2 --beta 0.1", "chat_prompts"),
    "rloo": (f"rloo {_GROUPS}", "chat_prompts"),
    "ppo": (f"ppo {_REWARD} --response_length 6 --num_ppo_epochs 2", "chat_prompts"),
    "online-dpo": (f"online-dpo {_REWARD} --max_new_tokens 6", "chat_prompts"),
    "distillation": (f"distillation {_TEACHER} --max_completion_length 6", "chat_prompts"),
    "gkd": (f"gkd {_TEACHER} --max_new_tokens 6", "messages"),
    "run": (f"run {_GROUPS} --max_staleness 0 --use_ray false", "chat_prompts"),
    "run-ray": (f"run {_GROUPS} --max_staleness 0 --workflow ci.commands.BesideAGame", "chat_prompts"),
}


class BesideAGame:
    """A workflow with a game's process, which must end when the run does."""

    def __init__(self):
        self._game = GameProcess("builtins:object", dict, "")

    async def run(self, model, task, auxiliary):
        await model.answer(task.prompt)

    def close(self):
        self._game.close()


@contextmanager
def scratch_folder():
    """With the models in it."""
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(_IMPORTED)
    with exiting_on_sigterm(), tempfile.TemporaryDirectory() as scratch:
        save_model(Path(scratch, "model"))
        save_model(Path(scratch, "teacher"), seed=1)
        yield Path(scratch)


def training_command(kind, scratch, folder, rows=12):
    words, layout = TRAINERS[kind]
    (data := scratch / f"{layout}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.rows(layout, rows)))
    paths = [f"--model_name_or_path={scratch / 'model'}", f"--dataset_name={data}", f"--output_dir={folder}"]
    return [*(word.format(scratch=scratch) for word in words.split()), "--per_device_train_batch_size=4", *paths]


@contextmanager
def started(arguments, log, exit_codes=(0,)):
    """Yields its process, which leads a group as a shell's job does. Any other exit code ends the script."""
    process = multiprocessing.Process(target=_run, args=(arguments, log))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
    if process.exitcode not in exit_codes:
        sys.exit(f"`burnish {' '.join(arguments)}` ended with {process.exitcode}:\n{log.read_text()[-3000:]}")


def _run(arguments, log):
    from burnish.cli import main

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    written = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(written, stream)
    _train_skills(arguments[1]) if arguments[0] == "skills" else main(arguments)


def _train_skills(folder):
    """A selector over two skills, one of which has memory. They have no command."""
    from burnish import skills

    upright = skills.maintain("height", 1, 0.2)
    children = [skills.Skill("swing", skills.maximise("height", -1, 1)), skills.Skill("hold", upright, memory="gru")]
    root, sensors = skills.Selector("pick", children, upright, hold=2), ["height", "side", "spin"]
    with suppress(KeyboardInterrupt):
        skills.Agent("Pendulum-v1", root, sensors=sensors, output_dir=folder, steps=6000, num_envs=4).train(workers=1)
