"""Short runs of `burnish run`, and the `GRPOTrainer` runs that they should equal."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import torch
import yaml
from safetensors.torch import load_file

from burnish.cli import main
from burnish.cluster.folder import RunFolder
from tests import tiny
from tests.cli.test_commands import write_rows
from tests.cluster import agents
from tests.online import runs as online

SETTINGS = {
    "max_steps": 4,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 12,
    "learning_rate": 0.05,
    "optim": "sgd",
    "max_grad_norm": 1e6,
    "logging_steps": 1,
    "save_steps": 2,
    "disable_tqdm": True,
    "use_cpu": True,
}


def command(model, folder, rows=None, **options):
    folder.mkdir(exist_ok=True)
    data = write_rows(folder / "tasks.jsonl", tiny.rows("chat_prompts", 16) if rows is None else rows)
    usual = {"model_name_or_path": model, "dataset_name": data, "reward_funcs": ["tests.cluster.agents.by_text"]}
    config = usual | {"use_ray": False, "max_staleness": 0, "output_dir": str(folder / "out")} | SETTINGS | options
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return ["run", str(folder / "run.yaml")]


def run(model, folder, *flags, **options):
    main([*command(model, folder, **options), *flags])
    return folder / "out"


def resume(model, folder, **options):
    return run(model, folder, "--resume_from_checkpoint=true", **options)


def metrics(output, name, stage=None):
    entries = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry and stage in (None, entry["stage"])]


def trainer_run(model, folder, method="GRPO", **options):
    trainer = online.train(method, model, folder / "expected", rewards=agents.by_text, **SETTINGS | options)
    trainer.save_model()
    return trainer


def assert_same_weights(found, expected):
    ours, theirs = (load_file(*each.glob("*.safetensors")) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@contextmanager
def rewarding(output, before_each=lambda number: None, url=None, batch=8):
    """Rewards each batch of waiting episodes as `agents.by_text` would. Yields those that were acknowledged."""
    acknowledged, is_over, deadline = [], False, time.monotonic() + 300

    def work():
        while not (is_over or RunFolder(output).state.get("buffer")):
            time.sleep(0.02)
        with closing(RunFolder(output).open_buffer(url)) as buffer:
            while not is_over:
                assert time.monotonic() < deadline
                if len(waiting := buffer.awaiting(batch)) < batch:
                    time.sleep(0.02)
                    continue
                before_each(len(acknowledged) // batch)
                for record in waiting:
                    buffer.reward(record.id, *agents.by_text([record.info["completion"]]))
                    acknowledged.append(record.id)

    with ThreadPoolExecutor(1) as threads:
        result = threads.submit(work)
        result.add_done_callback(lambda _: is_over or signal.raise_signal(signal.SIGINT))  # or the run would wait
        try:
            yield acknowledged
        finally:
            is_over = True
            result.result()
