"""oneDNN's linear operator, also in a form that is opaque to the compiler.

Inductor would copy a transposed factor for the operator itself, which takes it as it is.
"""

import torch
from torch import Tensor


def run_onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.burnish.onednn_linear(left, right, bias)
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


def _infer_shape(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[0])


_library = torch.library.Library("burnish", "FRAGMENT")
_library.define("onednn_linear(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_library.impl("onednn_linear", run_onednn_linear, "CompositeExplicitAutograd")
torch.library.register_fake("burnish::onednn_linear", _infer_shape, lib=_library)
