"""The metrics file and the recorded settings."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from burnish.runs.metrics import MetricsWriter
from burnish.runs.settings import SettingChange, check_settings, encode_settings


def test_scalars_are_written_as_strict_json(tmp_path):
    writer = MetricsWriter(tmp_path / "metrics.jsonl")
    writer.append([{"step": np.int64(1), "loss": math.nan, "norm": np.float32("inf"), "reward": np.float32(0.5)}])
    assert writer.path.read_text() == '{"step": 1, "loss": null, "norm": null, "reward": 0.5}\n'


def test_append_after_a_truncated_line_loses_only_that_line(tmp_path):
    writer = MetricsWriter(tmp_path / "metrics.jsonl", is_shared=True)
    writer.path.write_text('{"step": 1}\n{"step": 2, "lo')
    writer.append([{"step": 3}])
    assert writer.read() == [{"step": 1}, {"step": 3}]


def test_truncate_drops_only_later_steps_of_the_stage(tmp_path):
    writer = MetricsWriter(tmp_path / "metrics.jsonl")
    entries = [{"stage": stage, "step": step} for stage in ("sft", "grpo") for step in (1, 2)]
    writer.append(entries)
    assert writer.truncate(1, "grpo") == [entries[2]]
    assert writer.read() == entries[:3]


@dataclass
class Adapter:
    targets: set


def make_settings(**overrides):
    settings = {"adapter": Adapter({"q", "v"}), "path": Path("a"), "sizes": (1, 2), "reward": lambda: 0}
    return settings | {"limit": math.nan, "object": object(), "rate": 0.1, "steps": 4} | overrides


def test_changed_setting_is_returned_or_rejected_by_name():
    recorded = encode_settings(make_settings())
    assert check_settings(recorded, make_settings(unrecorded=1), Path("run")) == []
    assert check_settings(recorded, make_settings(steps=8), Path("run"), ["steps"]) == [SettingChange("steps", 4, 8)]
    with pytest.raises(ValueError, match=r"Cannot resume from run: `rate` was 0\.1 and is now 0\.2\. "):
        check_settings(recorded, make_settings(steps=8, rate=0.2), Path("run"), ["steps"])
