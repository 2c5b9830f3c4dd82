import random
import re
from pathlib import Path
from types import SimpleNamespace

from burnish.workflows import BUILT_IN
from tests.workflows.plays import built_in, play

PAGE = (Path(__file__).parents[2] / "docs" / "workflows.md").read_text(encoding="utf-8")


def test_the_manuals_examples_play():
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    secret = str(random.Random(7).randint(1, 5))
    assert play(SimpleNamespace(run=names["guess"]), {"highest": 5}, ["0", secret])[0] == {"reward": 1, "tries": 2}
    outcome, _ = play(built_in("text_environment", environment=names["Corridor"]), {"length": 2}, ["left", "right"])
    assert outcome.items() >= {("reward", 1), ("turns", 4)}


def test_the_manual_lists_every_built_in():
    assert all(f"\n| `{name}` |" in PAGE for name in BUILT_IN)
