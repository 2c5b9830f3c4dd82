"""Show and keep the latest completions."""

import json
import math
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from huggingface_hub import CommitScheduler
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerState

from burnish.data.prompts import Prompt
from burnish.rollout.episode import Episode
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.terminal import printable
from burnish.trainers.online.config import OnlineConfig

_SHOWN_CHARACTERS = 600


class CompletionLog(TrainerCallback):
    def __init__(self, reward_names: Sequence[str]) -> None:
        self._reward_names = reward_names
        self._latest: list[tuple[Episode, float, float]] = []
        self._uploader: CommitScheduler | None = None

    def note(
        self, episodes: Sequence[Episode], rewards: Sequence[float] = (), advantages: Sequence[float] = ()
    ) -> None:
        unknown = [math.nan] * len(episodes)
        self._latest = list(zip(episodes, rewards or unknown, advantages or unknown, strict=True))

    def on_train_begin(self, args: OnlineConfig, state: TrainerState, control: Any, **_: Any) -> None:
        if args.log_completions_hub_repo and state.is_world_process_zero:
            self._uploader = self._uploader or CommitScheduler(
                repo_id=args.log_completions_hub_repo,
                repo_type="dataset",
                folder_path=Path(args.output_dir) / "completions",
                private=args.hub_private_repo,
                token=args.hub_token,
                allow_patterns="*.parquet",
            )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._uploader:
            self._uploader.trigger().result()

    def on_log(self, args: OnlineConfig, state: TrainerState, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        if state.is_world_process_zero and self._latest:
            evaluates = any(name.endswith("_runtime") and name != "train_runtime" for name in logs)
            shown = args.num_completions_to_print
            if shown is None:
                shown = len(self._latest) if args.log_completions else not args.disable_tqdm
            if shown and getattr(args, "num_sample_generations", 1):
                self._print(
                    f"{'Evaluation at step' if evaluates else 'Step'} {state.global_step}",
                    shown,
                    shortened=not args.log_completions,
                )
            if args.log_completions:
                self._keep(args, state.global_step, "eval_completions" if evaluates else "completions")
        self._latest = []

    def _print(self, heading: str, count: int, shortened: bool) -> None:
        rewards = [reward for _, reward, _ in self._latest if not math.isnan(reward)]
        length = sum(episode.length for episode, _, _ in self._latest) / len(self._latest)
        mean_reward = f"mean reward {sum(rewards) / len(rewards):.3f}, " if rewards else ""
        lines = [f"{heading}: {mean_reward}mean length {length:.1f}"]
        for index in range(min(count, len(self._latest))):
            episode, reward, _ = self._latest[index * len(self._latest) // min(count, len(self._latest))]
            last_said = episode.prompt if isinstance(episode.prompt, str) else episode.prompt[-1:]
            for title, text in (
                ("Prompt", last_said),
                (f"Reward {reward:.3f}" if rewards else "Completion", episode.completion),
            ):
                shown = printable(_readable(text))
                if shortened and len(shown) > _SHOWN_CHARACTERS:
                    shown = f"{shown[: _SHOWN_CHARACTERS // 2]} … {shown[-_SHOWN_CHARACTERS // 2 :]}"
                lines += [f"  {title}:", textwrap.indent(shown, "    ")]
        tqdm.write("\n".join(lines))

    def _keep(self, args: OnlineConfig, step: int, name: str) -> None:
        columns = dict.fromkeys(column for episode, _, _ in self._latest for column in episode.notes)
        rows = [
            {"step": step, "prompt": _stored(episode.prompt), "completion": _stored(episode.completion)}
            | dict(zip(self._reward_names, episode.rewards, strict=False))
            | {column: episode.notes.get(column) for column in columns}
            | {"advantage": advantage}
            for episode, _, advantage in self._latest
        ]
        table = Dataset.from_list(rows, on_mixed_types="use_json")
        file_name = f"completions/{name}_{step:05d}.parquet"
        TrainerDirectory(args.output_dir).reserve(file_name)
        Path(args.output_dir, file_name).parent.mkdir(exist_ok=True)
        table.to_pandas().to_parquet(Path(args.output_dir, file_name))
        for reporter in (sys.modules[each] for each in ("wandb", "trackio") if each in args.report_to):
            frame = table.to_pandas()
            reporter.log(
                {name: reporter.Table(dataframe=frame.drop_duplicates("prompt") if args.log_unique_prompts else frame)}
            )


def _stored(text: Prompt) -> str:
    return text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)


def _readable(text: Prompt) -> str:
    if isinstance(text, str):
        return text
    lines = []
    for message in text:
        calls = [_stored([call["function"]]) for call in message.get("tool_calls") or ()]
        said = " ".join(
            str(each) for each in (message.get("reasoning_content"), message.get("content"), *calls) if each
        )
        lines.append(f"{message['role']}: {said}" if len(text) > 1 else said)
    return "\n".join(lines)
