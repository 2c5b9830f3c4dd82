"""A policy and its value model as one module, which is what optimizers and distributed wrappers expect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from burnish.data.packer import Budget
from burnish.data.sample import Sample
from burnish.models.head import Needs
from burnish.models.loading import transformer_of
from burnish.models.scorer import Scorer
from burnish.models.scores import Scores


class PolicyAndValue(nn.Module):
    def __init__(self, policy: Any, value_model: Any) -> None:
        super().__init__()
        self.policy, self.value_model = policy, value_model
        self.config, self.generation_config = policy.config, policy.generation_config
        self._no_split_modules = sorted({name for each in self.children() for name in each._no_split_modules or ()})  # type: ignore[union-attr]

    def forward(self, **inputs: dict[str, Any]) -> dict[str, Any]:
        """Runs each model that is named, on the inputs given for it."""
        return {name: getattr(self, name)(**own) for name, own in inputs.items()}

    def gradient_checkpointing_enable(self, *arguments: Any, **options: Any) -> None:
        for model in (self.policy, self.value_model):
            model.gradient_checkpointing_enable(*arguments, **options)


class JointScorer(Scorer):
    """Scores have the policy's summary, and then the value of the state before each scored token."""

    def __init__(self, pair: PolicyAndValue, budget: Budget, *, wrapped: nn.Module, **options: Any) -> None:
        def route(name: str) -> Callable[..., Any]:
            return lambda **inputs: wrapped(**{name: inputs})[name]

        super().__init__(transformer_of(pair.policy), budget, wrapped=wrapped, call=route("policy"), **options)
        self._critic = Scorer(transformer_of(pair.value_model), budget, call=route("value_model"), **options)
        if self._critic.traits.head is None:
            raise ValueError("`value_model` must be a causal model with a head that gives a value for each token.")
        self.columns += 1
        self.pack_also_for(self._critic)

    @contextmanager
    def constant_weights(self) -> Iterator[None]:
        with super().constant_weights(), self._critic.constant_weights():
            yield

    def release_memory(self) -> None:
        super().release_memory()
        self._critic.release_memory()

    @contextmanager
    def forward(self, samples: Sequence[Sample], needs: Needs, checkpointed: bool = False) -> Iterator[Scores]:
        with (
            self.staged(samples, needs, checkpointed) as (policy_inputs, read_policy),
            self._critic.staged(samples, Needs(), checkpointed) as (value_inputs, read_values),
        ):
            outputs = self.wrapped(policy=policy_inputs, value_model=value_inputs)
            scores, values = read_policy(outputs["policy"]), read_values(outputs["value_model"]).values
            yield replace(scores, values=torch.cat([scores.values, values[:, :1]], dim=1))
