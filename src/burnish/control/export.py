"""A policy as an ONNX graph, which runs without torch or Burnish."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from burnish import disk
from burnish.control.policy import Policy
from burnish.control.spaces import MASK
from burnish.control.storage import FORMAT_VERSION
from burnish.extras import require

MEMORY, NEXT_MEMORY, LIVE = "memory", "next_memory", "live"


class _OneStep(nn.Module):
    """Takes and gives flat tensors, `[batch, ...]`, or `[batch, members, ...]` for PettingZoo's agents."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, team = policy, policy.team
        shapes = {name: (leaf.shape, leaf.dtype) for name, leaf in team.seen.items()}
        shapes |= {MASK: ((team.choices.sum(),), bool)} if team.masked else {}
        shapes |= {MEMORY: ((policy.actor.memory_size,), np.float32)} if policy.actor.memory_size else {}
        shapes |= {LIVE: ((), bool)} if team.agents else {}
        batch = (2, team.members) if team.agents else (2,)
        self.examples = {name: torch.from_numpy(np.ones(batch + shape, kind)) for name, (shape, kind) in shapes.items()}
        self.output_names = [*team.acted, *[NEXT_MEMORY] * (MEMORY in shapes)]

    def forward(self, given: list[Tensor]) -> tuple[Tensor, ...]:
        policy, alone, count = self.policy, not self.policy.team.agents, given[0].shape[0]
        inputs = {name: each.unsqueeze(1) if alone else each for name, each in zip(self.examples, given, strict=True)}
        memory = inputs.pop(MEMORY) if MEMORY in inputs else policy.blank_memory(count)
        live = torch.ones(count, 1, dtype=torch.bool) if alone else inputs.pop(LIVE)
        draws, memory = policy({name: each[None] for name, each in inputs.items()}, memory, live[None])
        outputs = {name: each[0] for name, each in policy.actions.decode(draws).items()} | {NEXT_MEMORY: memory}
        return tuple(outputs[name].squeeze(1) if alone else outputs[name] for name in self.output_names)


def export(policy: Policy, path: Path) -> None:
    """The graph takes raw observations, and gives the best legal action. `policy` must be on the CPU."""
    require("onnxscript", extra="control", feature="Export")
    step = _OneStep(policy).eval()
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's, about its own workings
        program = torch.onnx.export(
            step,
            (list(step.examples.values()),),
            input_names=list(step.examples),
            output_names=step.output_names,
            dynamic_shapes=([{0: "batch"}] * len(step.examples),),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.model.metadata_props["burnish.control"] = json.dumps(
        {"format_version": FORMAT_VERSION, **policy.team.to_json()}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with disk.replacing(path) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())
