"""Decide whether a run compiles its models' layers."""

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from transformers.trainer_utils import has_length

from burnish.models.compiled_layers import CompileOptions, find_decoder_layers
from burnish.models.sharding import count_parameters
from burnish.trainers.config import TrainerConfig

# Compiling saves host time in each step, and memory traffic in proportion to parameters times sequences.
# On a CPU, matmuls take most of a step, and the gain is too small to require a C++ compiler by default.
_MIN_STEPS = 500
_MIN_WORK = 1e13
# Generation calls the model for each token, but replays most calls as CUDA graphs.
GENERATING_PASSES_PER_STEP = 10


def select_compile_options(
    args: TrainerConfig, model: Any, train_dataset: Any, passes_per_step: int = 1
) -> CompileOptions | None:
    """Return None for eager layers. No timing is involved, so that a resumed run rounds as before.

    `passes_per_step` is roughly how many times a step calls the model, which is large if the step generates.
    """
    if args.torch_compile is not None:
        is_enabled = args.torch_compile
    else:
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        step_count: float = args.max_steps
        if step_count <= 0 and has_length(train_dataset):
            row_count = len(train_dataset) * getattr(args, "num_generations", 1)
            step_count = args.num_train_epochs * row_count / (batch_size * args.world_size)
        work = count_parameters(model) * batch_size * step_count
        is_enabled = args.device.type == "cuda" and (step_count * passes_per_step >= _MIN_STEPS or work >= _MIN_WORK)
    if not is_enabled:
        return None
    orders_gradients = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage < 3
    return CompileOptions(args.torch_compile_backend or "inductor", args.torch_compile_mode, orders_gradients)


def disable_model_compilation(accelerator: Accelerator) -> None:
    """Accelerate would wrap the whole model in `torch.compile`."""
    accelerator.state.dynamo_plugin.backend = DynamoBackend.NO


def gather_whole_layers(model: Any, accelerator: Accelerator) -> None:
    """Make ZeRO-3 gather a layer's weights in one hook. By default it has hooks inside the layer, which stay eager."""
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.zero_stage == 3:
        from deepspeed.utils import set_z3_leaf_modules

        layers = find_decoder_layers(model)
        set_z3_leaf_modules(model, list({type(layer) for layer in layers}), raise_if_not_found=False)
        for layer in layers:
            if any(parameter.requires_grad for parameter in layer.parameters()):
                layer.register_forward_pre_hook(_require_input_gradient)


def _require_input_gradient(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """ZeRO-3 reduces such a layer's gradients in a backward hook, which runs too early if no input has a gradient."""
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()
