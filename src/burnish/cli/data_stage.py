"""A pipeline as a stage of `burnish run`."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.curate.pipeline import Pipeline, models_needed, step_entry
from burnish.data.config_file import read_config
from burnish.data.sources import check_exists
from burnish.declare import check, option
from burnish.runs.outputs import STAGE_DATA
from burnish.terminal import printable


@dataclass
class PipelineArguments:
    pipeline: str | None = option(None, "A pipeline's file.")
    steps: list[str] | None = option(None, "Its steps, in place of a file.")
    # Those of the run that no trainer declares here.
    output_dir: str | None = option(None, "The run's folder.")
    resume_from_checkpoint: str | None = option(None, "Go on with the run.")
    use_cpu: bool = option(False, "Ask the cluster for no GPU.")
    buffer_url: str | None = option(None, "The run's database, which gets the scores.")


def pipeline_of(given: Namespace, run_folder: Path, has_own_data: bool, has_input_yet: bool) -> Pipeline:
    """It is checked as far as it can be before the stages in front of it have run."""
    check(bool(given.pipeline) != bool(given.steps), "A data stage needs either `pipeline`, a file, or `steps`.")
    entries = read_config(Path(given.pipeline)) if given.pipeline else {"steps": given.steps}
    if has_own_data or "input" not in entries:
        check(bool(given.dataset_name), "Name a data stage's input with `dataset_name`, or with `input` in its file.")
        entries |= {
            "input": given.dataset_name,
            "split": given.dataset_train_split,
            "dataset_config": given.dataset_config,
        }
        entries["dataset_columns"] = given.dataset_columns or entries.get("dataset_columns")
    if isinstance(entries.get("steps"), list):
        entries["steps"] = [_with_model(*step_entry(each), given.model_name_or_path) for each in entries["steps"]]
    database = given.buffer_url if given.buffer_url not in (None, "queue") else str(run_folder / "buffer.sqlite")
    entries |= {"output": str(Path(given.output_dir) / STAGE_DATA), "dropped": None}
    pipeline = Pipeline(**{"store": database} | entries)
    pipeline.make_steps()
    for source in pipeline.inputs if has_input_yet else ():
        check_exists(str(source))
    return pipeline


def _with_model(name: str, options: dict[str, Any], model: str) -> dict[str, Any]:
    """A step that needs a model and names none gets the run's, as far as it has been trained."""
    return {name: ({"model": model} if "model" in models_needed(name, options) else {}) | options}


def curate(pipeline: Pipeline) -> dict[str, float]:
    """Returns its metrics."""
    if Path(str(pipeline.options.output)).exists():  # the run was killed before it could note that
        return {}
    result = pipeline.run()
    print(printable(str(result)))
    dropped = {f"data/dropped/{reason}": count for reason, count in result.reasons.items()}
    return {"data/read": result.read, "data/written": result.written, **dropped}
