"""Other libraries' linear layers on a weight that they have packed, as calls of no arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubek.kernels import torch_private
from cubek.kernels.layouts import Weight, join_nibbles
from cubek.ops.matmul.weight_vendor import TorchInt4

Call = Callable[[], Any]


def torch_int8(x: Tensor, values: Tensor, scales: Tensor) -> Call:
    return partial(torch_private.int8_mm, x, values, scales.view(-1).to(x.dtype))


def torch_int4(x: Tensor, codes: Tensor, scales: Tensor, group: int) -> Call:
    """It takes only whole groups. The input is padded beforehand, at no cost to it."""
    packed, pairs, _ = TorchInt4(group).pack(Weight(codes, scales))
    assert pairs is not None
    padded = functional.pad(x, (0, -x.shape[1] % group))
    return partial(torch_private.int4_mm, padded, packed, group, pairs)


def torch_packed(x: Tensor, weight: Tensor) -> list[Call]:
    """As Inductor's freezing calls oneDNN and MKL, each packed for this number of rows."""
    mkldnn, rows = torch.ops.mkldnn, len(x)
    reordered = mkldnn._reorder_linear_weight(weight, rows)
    calls: list[Call] = [
        partial(mkldnn._linear_pointwise.default, x, reordered, None, "none", [], "")
    ]
    if torch.backends.mkl.is_available():
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
        calls.append(partial(torch.ops.mkl._mkl_linear.default, x, packed, weight, None, rows))
    return calls


def onnx_int4(x: Tensor, codes: Tensor, scales: Tensor, group: int) -> Call:
    """ONNX Runtime's MatMulNBits, computing in fp32, on as many threads as torch has."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    n, k = codes.shape
    blobs = join_nibbles(functional.pad(codes, (0, -k % group))).view(n, -1, group // 2)
    sizes = {"K": k, "N": n, "bits": 4, "block_size": group, "accuracy_level": 1}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, list(x.shape))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [len(x), n])],
        [numpy_helper.from_array(blobs.numpy(), "w"), numpy_helper.from_array(scales.numpy(), "s")],
    )
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=sets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    names, feed = ["y"], {"x": x.numpy()}
    return lambda: session.run(names, feed)[0]
