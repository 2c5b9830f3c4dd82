"""The manual's examples run, on a tiny model in place of the real one."""

import io
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from burnish.cli import main
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime" if page.name == "skills.md" else "peft")
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target

    monkeypatch.chdir(tmp_path)
    for name in (REAL_MODEL, "Qwen/Qwen3-0.6B"):
        tiny.save(tmp_path / name)  # a folder of that name comes before the Hub
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello!\n"))
    variables = {}
    for language, code in re.findall(r"```(python|sh|yaml)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, variables)
        elif language == "yaml":
            Path("run.yaml").write_text(code)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                # Commands that launch several processes are run in tests/distributed.
                if line.startswith("burnish ") and "--num_processes" not in line:
                    main(shlex.split(line, comments=True)[1:])


def test_the_options_page_is_current():
    render = runpy.run_path(str(ROOT / "docs" / "make_options.py"))["render"]
    assert (ROOT / "docs" / "options.md").read_text(encoding="utf-8") == render(), "run docs/make_options.py"


def test_every_list_of_pythons_agrees():
    pythons = yaml.safe_load((ROOT / "conda_build_config.yaml").read_text())["python"]
    cpu, gpu = (
        yaml.safe_load((ROOT / ".github" / "workflows" / name).read_text())["jobs"]["tests"]["strategy"]["matrix"]
        for name in ("cpu.yml", "gpu.yml")
    )
    assert [cell.removesuffix(":usual") for cell in cpu["cell"] if cell.endswith(":usual")] == gpu["python"] == pythons
    tested = list(dict.fromkeys(cell.partition(":")[0] for cell in cpu["cell"]))
    assert re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text()) == tested
    assert (ROOT / ".python-version").read_text().strip() in pythons


def test_the_arithmetic_example_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("reasoning_gym")
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / REAL_MODEL)
    monkeypatch.setattr("sys.argv", ["example", "--steps=2", "--held-out=8"])
    runpy.run_path(str(ROOT / "examples" / "arithmetic_grpo.py"), run_name="__main__")
    assert "Held-out accuracy" in capsys.readouterr().out
    assert Path("runs/arithmetic/curve.png").exists()


@pytest.mark.download
def test_the_quickstart_teaches_the_real_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert 'After:   {"guests": 6, "day": "Thursday", "time": "8 pm"}' in output
    assert "Before:  {" not in output
