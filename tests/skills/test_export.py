import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

from burnish import skills
from tests.skills.tools import play
from tests.skills.toys import Doors, Levers, agent

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "skills"


def doors(folder=None, shift=0):
    teacher = skills.Teacher(mask=lambda s: [True, True, s.sum > shift], sensors=["best", "sum"])
    perceptors = [skills.Perceptor("sum", lambda s: s.noise.sum())]
    return agent(Doors, skills.Skill("open", teacher), folder, perceptors=perceptors)


@pytest.fixture(scope="module")
def with_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doors")
    return doors(folder).train().export(folder / "export", code=f"{__name__}:doors")


def test_an_exported_agent_acts_the_same_without_torch_or_any_code(tmp_path):
    there_and_back = skills.approach("x", 1, 1).then(skills.approach("x", -1, 1))
    teacher = skills.Teacher(goal=there_and_back, action_space=Box(-0.5, 0.5, (1,)))
    pair = skills.Population("pair", teacher, skills.Coach(max_steps=3), memory="gru", sequence_length=4)
    root = skills.Selector("pick", [pair], hold=2)
    sensors = [skills.Sensor("x", 0, scale=2, offset=0.1)]
    trained = agent(Levers, root, tmp_path, sensors=sensors, learning_rate=0.05).train()
    folder = trained.export(tmp_path / "export")
    assert sorted(each.name for each in folder.iterdir()) == ["manifest.json", "pair.onnx", "pick.onnx"]
    series = np.random.default_rng(0).normal(size=(40, 1)).tolist()
    script = (
        "import json, sys; sys.modules.update(torch=None, transformers=None, safetensors=None, grpc=None)\n"
        "from burnish import skills\n"
        f"player = skills.load({str(folder)!r})\n"
        f"print(json.dumps([[float(each[0]) for each in player.act(seen).values()] for seen in {series}]))"
    )
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, env=os.environ).stdout
    player = trained.player()
    expected = [[each[0] for each in player.act(seen).values()] for seen in series]
    assert np.allclose(json.loads(output), expected, atol=1e-5) and np.std(expected) > 0.01


def test_code_runs_only_if_it_is_passed_or_trusted(with_code, tmp_path, monkeypatch):
    expected = [play(doors(with_code.parent).player(), Doors(), seed) for seed in range(9)]
    for player in (skills.load(with_code, doors()), skills.load(with_code, trust_code=True)):
        assert [play(player, Doors(), seed) for seed in range(9)] == expected

    folder = shutil.copytree(with_code, tmp_path / "export")
    (tmp_path / "planted.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"code": "planted:agent"}))
    with pytest.raises(ValueError, match=r"needs code for: the perceptor `sum`, `mask` of `open`\..*'planted:agent'"):
        skills.load(folder)
    assert play(skills.load(folder, doors(), trust_code=True), Doors()) == expected[0]


def test_other_code_and_other_graphs_are_refused(with_code, tmp_path):
    with pytest.raises(ValueError, match="differ in: the skill `open`"):
        skills.load(with_code, doors(shift=1))
    assert skills.load(with_code, doors(shift=1), check_code=False)
    with pytest.raises(ValueError, match="differ in: `open`, `other`"):
        skills.load(with_code, agent(Doors, skills.Skill("other")), check_code=False)
    folder = shutil.copytree(with_code, tmp_path / "export")
    (folder / "open.onnx").write_bytes(b"other")
    with pytest.raises(ValueError, match=r"open\.onnx is not the graph that was exported"):
        skills.load(folder, doors())
    for text, message in [("{", "is damaged"), ("[]", "not written by"), ('{"format_version": 9}', "newer Burnish")]:
        (folder / "manifest.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            skills.load(folder)


def test_export_writes_over_nothing_unasked(with_code):
    trained = doors(with_code.parent)
    with pytest.raises(ValueError, match="is not empty"):
        trained.export(with_code)
    with pytest.raises(ValueError, match="holds more than an exported agent"):
        trained.export(with_code.parent, overwrite=True)


@pytest.fixture
def cstr(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return __import__("cstr")


def test_the_reactor_has_the_textbooks_steady_states_and_dynamics(cstr):
    assert cstr.steady_state(8.57) == pytest.approx((311.3, 298.0), abs=0.05)
    assert cstr.steady_state(2) == pytest.approx((373.1, 305.0), abs=0.05)
    assert [cstr.TARGETS[step] for step in (0, 22, 48, 74, 90)] == pytest.approx([8.57, 8.57, 5.285, 2, 2])
    reactor = cstr.Reactor()
    reactor.reset(seed=0, options={"start": 80, "upset": 3})
    c, t, coolant = reactor.concentration, reactor.temperature, reactor.coolant - 10
    for _ in range(5000):
        rate = 34930800 * np.exp(-11843 / (1.985875 * t)) * c
        c, t = c + 1e-4 * (10 - c - rate), t + 1e-4 * (298.2 - t + (5960 * rate - 150 * (t - coolant)) / 500)
    reactor.step([-25])
    assert (reactor.concentration, reactor.temperature) == pytest.approx((c, t), abs=0.005)
    reactor.reset(seed=0)
    assert any(reactor.step([10])[2] for _ in range(8)) and reactor.temperature == 400


def test_the_reactor_example_runs(cstr, tmp_path, monkeypatch):
    flags = ["--seed=1", f"--output_dir={tmp_path}", "--share=0.001", "--episodes=2", "--workers=1"]
    monkeypatch.setattr("sys.argv", ["reactor.py", *flags])
    exported = []  # five graphs would take longer than all else here
    monkeypatch.setattr(skills.Agent, "export", lambda self, folder, overwrite: exported.append(self.status()))
    monkeypatch.setattr(skills, "load", lambda folder, code: code.player())
    runpy.run_path(str(EXAMPLES / "reactor.py"), run_name="__main__")
    comparison = json.loads((tmp_path / "comparison.json").read_text())
    assert comparison.keys() == {"controller", "single", "selector"}
    assert all(0 < each["rms_error"] < 9 and 0 <= each["runaways"] <= 2 for each in comparison.values())
    assert [list(each.values()) for each in exported] == [["trained"], ["trained"] * 4, []]


@pytest.mark.parametrize(("name", "steps"), [("group", 16_000), ("coordinated_set", 12_000), ("population", 5_000)])
def test_the_small_examples_learn(name, steps, tmp_path):
    make_agent = runpy.run_path(str(EXAMPLES / f"{name}.py"))["make_agent"]
    before, after = (make_agent(tmp_path, each).train().evaluate(episodes=32).success_rate for each in (1, steps))
    assert after > before + 0.25
