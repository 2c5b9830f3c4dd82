import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

in_matrix_only = pytest.mark.skipif(not os.environ.get("EVERY_SCENARIO"), reason="needs EVERY_SCENARIO=1")


@in_matrix_only
def test_the_comparison_runs_offline_and_finds_the_same_losses():
    pytest.importorskip("trl")
    script = Path(__file__).parents[1] / "benchmarks" / "compare.py"
    command = [sys.executable, script, "dpo-long", "--random-model=tiny", "--steps=2", "--rows=4"]
    row = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
    name, *_, gap_in_loss = row.strip("| ").split(" | ")
    assert name == "dpo-long"
    assert float(gap_in_loss) < 1e-3


@in_matrix_only
def test_the_gpu_benchmark_reports_each_setting_that_ran():
    pytest.importorskip("trl")
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "sft-tiny-2", "--steps=1", "--settings", "burnish-eager", "trl"]
    row = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
    name, *_, peer_settings, gap_in_loss = row.strip("| ").split(" | ")
    assert (name, peer_settings) == ("sft-tiny-2", "trl")
    assert float(gap_in_loss) < 1e-3


@pytest.mark.parametrize("workload", ["grpo-long", "generate"])
def test_the_online_workloads_run(workload, model_dir, monkeypatch, capsys):
    directory = Path(__file__).parents[1] / "benchmarks"
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(
        "sys.argv", ["measure.py", "burnish", workload, f"--model={model_dir}", "--steps=2", "--tokens=4"]
    )
    runpy.run_path(str(directory / "measure.py"), run_name="__main__")
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(result["losses"]) == (2 if workload == "grpo-long" else 0)
