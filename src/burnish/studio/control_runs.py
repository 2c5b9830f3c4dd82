"""Playing and resuming the saved agent of a `burnish control` run."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path

from burnish.declare import check
from burnish.extras import require
from burnish.studio.document import to_yaml
from burnish.studio.runs import Run
from burnish.studio.supervisor import build_environment


def read_code_paths(run_directory: Path) -> list[str]:
    """Return the import paths that loading the agent's environment would call. This runs in a worker.

    They come from the checkpoint, which is what `trust_code` applies to, and not from its copy in `run.json`.
    """
    require("gymnasium", extra="control", feature="`burnish control`")
    from burnish.control.storage import read_record

    env_spec = read_record(run_directory)["envs"]["recipe"]
    source = env_spec.get("source") or ""
    return [*([source] if ":" in source else []), *env_spec.get("wrappers", ())]


def build_resume_text(output_dir: str, code_paths: list[str]) -> str:
    """Return the YAML of a resume form. A comment names the code that it trusts."""
    trust_entry = f"# The environment imports and calls {json.dumps(code_paths)}\ntrust_code: true\n"
    return to_yaml({"output_dir": output_dir}) + (trust_entry if code_paths else "")


async def evaluate_agent(run: Run, episode_count: int, seed: int, trust_code: bool = False) -> list[float]:
    """Return the episode returns of the latest checkpoint. Training records only their means."""
    arguments = ["control", "eval", str(run.folder), "--json", "--device=cpu"]
    arguments += [f"--episodes={episode_count}", f"--seed={seed}", f"--trust_code={trust_code}"]
    # The run's module directory could shadow any import, so it needs the same trust as the factory.
    variables = build_environment(run.module_directory if trust_code else None)
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "burnish", *arguments, stdout=pipe, stderr=pipe, env=variables
    )
    try:
        stdout, stderr = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    check(process.returncode == 0, stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return json.loads(stdout.splitlines()[-1])["returns"]
