"""Print each of pyproject.toml's lower bounds as an exact pin, for use as constraints."""

import re
from pathlib import Path

for name, version in re.findall(
    r'"([a-z][\w-]*)>=([\d.]+)', (Path(__file__).parents[1] / "pyproject.toml").read_text()
):
    if name != "hatchling":
        print(f"{name}=={version}")
