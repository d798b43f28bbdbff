"""One gradient of a convolution on its own, as a compiled graph asks for it."""

from torch import Tensor

from cubek.core.conv import DATA_GRAD, WEIGHT_GRAD
from cubek.runtime import serving
from cubek.runtime.conv_calls import ConvCall
from cubek.runtime.conv_plans import plan_gradient
from cubek.runtime.guards import identify_conv
from cubek.runtime.planner import Strategy


def conv_gradients(
    dy: Tensor, x: Tensor, w: Tensor, call: ConvCall, of_weight: bool, strategy: Strategy
) -> Tensor:
    state, pass_ = serving.current, WEIGHT_GRAD if of_weight else DATA_GRAD
    tensors = identify_conv(x, w, None, strategy, state.planner.host)
    if isinstance(tensors, str):
        state.planner.ledger.left_to_torch.calls += 1
        return call.gradient_by_torch(pass_, dy, x, w)
    key = (tensors, call, pass_)
    if (remembered := state.launches.get(key)) is None:
        launch, outcome = plan_gradient(state.planner, x, w, call, pass_, strategy)
        remembered = state.remember(key, launch, state.planner.ledger.tally(outcome))
    launch, tally = remembered
    tally.calls += 1
    return launch(dy, x, w)
