"""Fail unless TRL and each named extra are installed in a supported version. Usage: require_extras.py [EXTRA...]"""

import sys
from importlib import metadata

from packaging.requirements import Requirement


def main(*extras):
    requirements = [Requirement(each) for each in metadata.requires("burnish")]
    needed = [Requirement("trl")]
    for extra in extras:
        own = [each for each in requirements if each.marker and each.marker.evaluate({"extra": extra})]
        if not own:
            sys.exit(f"Burnish has no extra `{extra}` on this Python.")
        needed += own
    for requirement in needed:
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            sys.exit(f"{requirement.name} is not installed.")
        if not requirement.specifier.contains(version, prereleases=True):
            sys.exit(f"{requirement.name} is at {version}, outside {requirement.specifier}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
