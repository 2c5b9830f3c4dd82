"""`burnish data` from Python. `data` is a path, a Hub id, a dataset or a list of rows, and options are the flags'."""

import os
from dataclasses import fields
from typing import Any

from burnish.curate.comparing import Comparison, compare_sources
from burnish.curate.options import CompareOptions, FileOptions, PlanOptions
from burnish.curate.pipeline import Pipeline, Result
from burnish.curate.planning import draft_pipeline
from burnish.curate.reading import Source
from burnish.data.settings import build

_Path = str | os.PathLike[str]


def run_step(name: str, data: Any, output: _Path | None = None, **options: Any) -> Result:
    of_files = {each.name: options.pop(each.name) for each in fields(FileOptions) if each.name in options}
    return Pipeline(data, [{name: options}], output=output, **of_files).run()


def clean(data: Any, output: _Path | None = None, **options: Any) -> Result:
    """Drop empty, malformed and duplicate rows, and those that the options filter out."""
    return run_step("clean", data, output, **options)


def convert(data: Any, output: _Path | None = None, **options: Any) -> Result:
    """Rename columns, and change the layout or the kind of file."""
    return run_step("convert", data, output, **options)


def score(data: Any, output: _Path | None = None, **options: Any) -> Result:
    """Add difficulty, quality and diversity to each row's `_scores`."""
    return run_step("score", data, output, **options)


def select(data: Any, output: _Path | None = None, **options: Any) -> Result:
    """Take the best `count` rows by weighted priority, best first."""
    return run_step("select", data, output, **options)


def synthesize(data: Any, output: _Path | None = None, **options: Any) -> Result:
    """Rewrite prompts, or make answers or pairs by best-of-n. With an `output`, it resumes after a kill."""
    return run_step("synthesize", data, output, **options)


def compare(first: Any, second: Any, **options: Any) -> Comparison:
    own = build(CompareOptions, options)
    columns = [own.key] if own.key else []
    return compare_sources((Source(first, own, columns), Source(second, own, columns)), own)


def plan(request: str, **options: Any) -> str:
    """A pipeline that a model has drafted, as YAML. It is valid, and nothing of it has run."""
    return draft_pipeline(request, build(PlanOptions, options))
