"""Check a channel's index against its files and pyproject.toml. Usage: check_channel.py CHANNEL_DIR PYTHON..."""

import hashlib
import json
import re
import sys
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def wanted(requirements, python):
    applying = (
        r for r in map(Requirement, requirements) if not r.marker or r.marker.evaluate({"python_version": python})
    )
    return {{"torch": "pytorch"}.get(each.name, each.name): each.specifier for each in applying}


def stated(specs):
    pairs = (spec.split(" ", 1) for spec in specs)
    return {name: SpecifierSet(versions) for name, versions in pairs if name not in ("python", "python_abi")}


def check_record(path, record, python):
    content = path.read_bytes()
    minor = int(python.split(".")[1])
    optional = [each for extra in PROJECT["optional-dependencies"].values() for each in extra if "burnish[" not in each]
    facts = {
        "license": (record["license"], PROJECT["license"]),
        "noarch": (record.get("noarch"), None),
        "size": (record["size"], len(content)),
        "sha256": (record["sha256"], hashlib.sha256(content).hexdigest()),
        "md5": (record["md5"], hashlib.md5(content).hexdigest()),
        "Python pin": (f"python >={python},<3.{minor + 1}.0a0" in record["depends"], True),
        "depends": (stated(record["depends"]), wanted(PROJECT["dependencies"], python)),
        "constrains": (stated(record["constrains"]), wanted(optional, python)),
    }
    for name, (found, expected) in facts.items():
        if found != expected:
            sys.exit(f"{path.name}: {name} is {found}, but should be {expected}")


def main(channel, *pythons):
    folder = Path(channel, "linux-64")
    index = json.loads((folder / "repodata.json").read_text())
    for python in pythons:
        for section in ("packages", "packages.conda"):
            pattern = rf"burnish-{re.escape(PROJECT['version'])}-py{python.replace('.', '')}(h\w+)?_\d+\."
            names = [name for name in index[section] if re.match(pattern, name)]
            if len(names) != 1:
                sys.exit(f"`{section}` should have one build for Python {python}, but has {names}")
            check_record(folder / names[0], index[section][names[0]], python)
    print(f"{2 * len(pythons)} records agree with their files and with pyproject.toml.")


if __name__ == "__main__":
    main(*sys.argv[1:])
