"""Run a model's decoder layers through `torch.compile`.

All layers of a type share one graph, whose token dimension is dynamic. A new graph is compared with the eager layer
before it is used, and any failure selects the eager layers for the rest of the run.
"""

import logging
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from burnish.models.gradient_order import call_with_ordered_gradients
from burnish.models.layer_check import check_compiled_layer
from burnish.models.patching import replaced_forwards
from burnish.ops.triton_support import can_run_triton

logger = logging.getLogger(__name__)

_MAX_GRAPHS = 32  # for one model; more means that its layers depend on values that keep changing
_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_INDUCTOR_OPTIONS = {
    # Round as eager operators do, so that the policy's and the reference's graphs give equal log-probs.
    "emulate_precision_casts": True,
    # Draw the dropout masks of eager operators, which a previewed pack must be able to repeat.
    "fallback_random": True,
    # Never choose a reduction order by timing, so that a resumed run rounds as before.
    "deterministic": True,
    # Inductor's own CUDA graphs would record each layer for each token count.
    "triton.cudagraphs": False,
}


@dataclass(frozen=True)
class CompileOptions:
    """The `backend` and `mode` arguments of `torch.compile`, and whether to fix the order of a layer's gradients."""

    backend: str | Callable[..., Any] = "inductor"
    mode: str | None = None
    orders_gradients: bool = False


def find_decoder_layers(model: Any) -> list[nn.Module]:
    """The layers of the language model, without those of a vision encoder."""
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def _call_layer(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], collects_routing: bool
) -> tuple[Any, list[Tensor]] | None:
    """The traced function. Returns the output and any router logits, or None if no compiled graph matched."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    return _run_layer(layer, args, kwargs, collects_routing)


def _run_layer(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], collects_routing: bool
) -> tuple[Any, list[Tensor]]:
    if not collects_routing:
        return type(layer).forward(layer, *args, **kwargs), []
    # The hooks of transformers append to the active collector, which a graph can only return, not modify.
    collected: dict[str, list[Tensor]] = {"router_logits": []}
    token = output_capturing._active_collector.set(collected)
    try:
        return type(layer).forward(layer, *args, **kwargs), collected["router_logits"]
    finally:
        output_capturing._active_collector.reset(token)


class CompiledLayers:
    """The compiled graphs of one model's decoder layers.

    Kernels are tuned for `token_count_hint` tokens and not for the first input, which differs in a resumed run.
    """

    def __init__(self, model: Any, options: CompileOptions, token_count_hint: int) -> None:
        self.graph_count = 0
        self.fallback_reason: str | None = None
        self._options, self._token_count_hint = options, token_count_hint
        layers = find_decoder_layers(model)
        self._hook_tables = {layer: _find_hook_tables(layer) for layer in layers}
        # Dynamo caches graphs on the code object. With a copy, a rejected graph can never serve another model.
        self._function = FunctionType(_call_layer.__code__.replace(), globals())
        self._run_cached_graph = torch._dynamo.run(self._function)
        if all("forward" in vars(layer) for layer in layers):
            self._fall_back("it has no decoder layers with an unmodified `forward`")

    @contextmanager
    def enabled(self, uses_graphs: bool = True) -> Iterator[None]:
        """Use the compiled layers for one pack's forward and backward passes, or for a series of decoding steps.

        Without `uses_graphs`, the layers run eagerly, but still with any fixed order of gradients.
        """
        compiled_so_far: set[nn.Module] = set()
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for layer in self._hook_tables:
            may_compile = uses_graphs and "forward" not in layer.__dict__
            forward = partial(self._forward, layer, compiled_so_far) if may_compile else layer.forward
            orders_gradients = self._options.orders_gradients
            forwards[layer] = partial(call_with_ordered_gradients, layer, forward) if orders_gradients else forward
        # Checkpointing must stay outside the graph, or each layer's own checkpoint function would be traced.
        checkpointed: list[Any] = [layer for layer in forwards if layer.gradient_checkpointing and layer.training]
        for layer in checkpointed:
            forwards[layer] = partial(_call_checkpointed, layer._gradient_checkpointing_func, forwards[layer])
            layer.gradient_checkpointing = False
        try:
            with replaced_forwards(forwards):
                yield
        finally:
            for layer in checkpointed:
                layer.gradient_checkpointing = True

    def _forward(self, layer: nn.Module, compiled_so_far: set[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
        hooks = [hook for table in self._hook_tables[layer] if table for hook in table.values()]
        # Any hook but those that collect router logits may have side effects or state, so its layer runs eagerly.
        is_traceable = all(getattr(hook, "__module__", None) == output_capturing.__name__ for hook in hooks)
        result = None
        # A checkpointed layer must be recomputed as it first ran, even if a later layer has failed since.
        if is_traceable and (self.fallback_reason is None or layer in compiled_so_far):
            result = self._run_cached_graph(layer, args, kwargs, bool(hooks))
            if result is None and self._compile(layer, args, kwargs, bool(hooks)):
                result = self._run_cached_graph(layer, args, kwargs, bool(hooks))
                if result is None:
                    self._fall_back("a new graph's guards reject the inputs that it was compiled for")
        if result is None:
            return type(layer).forward(layer, *args, **kwargs)
        compiled_so_far.add(layer)
        output, router_logits = result
        if router_logits:
            (output_capturing._active_collector.get() or {}).get("router_logits", []).extend(router_logits)
        return output

    def _compile(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], collects_routing: bool) -> bool:
        """Compile and check a graph for these inputs. Returns whether it may be used."""
        try:
            if self.graph_count == _MAX_GRAPHS:
                raise NotImplementedError(f"its layers need more than {_MAX_GRAPHS} graphs")
            if any(isinstance(value, UserDict) for value in kwargs.values()):  # its contents would need a graph each
                raise NotImplementedError("its layers exchange state through a mutable argument")
            self.graph_count += 1
            with _configure_compiler():
                run_compiled = partial(self._run_compiler, layer, collects_routing=collects_routing)
                run_eager = partial(_run_layer, layer, collects_routing=collects_routing)
                check_compiled_layer(layer, run_compiled, run_eager, args, kwargs)
        except torch.OutOfMemoryError:
            torch._dynamo.eval_frame.remove_from_cache(self._function.__code__)  # the new graph is unchecked
            self.graph_count = 0
            raise
        except Exception as error:  # tracing arbitrary layers and building their kernels may fail in any way
            logger.debug("Compiling %s failed.", type(layer).__name__, exc_info=True)
            cause = getattr(error, "inner_exception", error)  # dynamo wraps the errors of a backend
            self._fall_back(f"{type(cause).__name__}: {cause}".splitlines()[0])
        return self.fallback_reason is None

    def _run_compiler(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], collects_routing: bool
    ) -> Any:
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        hidden_states = tensors[0]
        token_count = hidden_states.shape[-2]
        for tensor in tensors if token_count > 1 else ():
            if token_count in tensor.shape:
                torch._dynamo.mark_dynamic(
                    tensor, tensor.shape.index(token_count), hint_override=self._token_count_hint
                )
        backend, options = self._options.backend, None
        if backend == "inductor":
            if hidden_states.is_cuda and not can_run_triton(hidden_states.device):
                raise NotImplementedError("Inductor needs Triton")
            options = torch._inductor.list_mode_options(self._options.mode or "default") | _INDUCTOR_OPTIONS
        compiled = torch.compile(self._function, backend=backend, options=options, fullgraph=True, dynamic=False)
        result = compiled(layer, args, kwargs, collects_routing)
        if result is None:
            raise NotImplementedError("torch.compile is disabled")
        return result

    def _fall_back(self, reason: str) -> None:
        self.fallback_reason = reason
        logger.warning("The model's layers run without compilation, which is slower: %s", reason)


def _find_hook_tables(layer: nn.Module) -> list[Mapping[int, Any]]:
    """The dictionaries of all hooks that would run inside the layer's `forward`."""
    _, *submodules = layer.modules()
    global_tables = [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_ATTRIBUTES]
    return global_tables + [getattr(module, name) for module in submodules for name in _HOOK_ATTRIBUTES]


def _call_checkpointed(
    checkpoint: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return checkpoint(partial(forward, **kwargs), *args) if torch.is_grad_enabled() else forward(*args, **kwargs)


@contextmanager
def _configure_compiler() -> Iterator[None]:
    with (
        torch._dynamo.config.patch(
            recompile_limit=_MAX_GRAPHS + 1,
            optimize_ddp=False,  # a layer is already small enough for its gradients to overlap with communication
            skip_fsdp_guards=False,  # an adapter may be switched off, or the mode may change
        ),
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        yield
