"""The names of Dynamo and Inductor that are not public. Importing them takes a second or two."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch._guards import CompileContext, TracingContext, detect_fake_mode
from torch._inductor import config, ir
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.freezing import enforce_as_strided_input_layout
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import register_lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from cubek.kernels import torch_private


def _operator(name: str) -> Any:
    """None in a torch that was built without that library."""
    library, _, operator = name.partition(".")
    return getattr(getattr(torch.ops, library), operator, None)


# What freezing makes of a product or a convolution on a CPU. Activations are fused later.
MKL_LINEAR = _operator("mkl._mkl_linear")
MKLDNN_LINEAR = _operator("mkldnn._linear_pointwise")
MKLDNN_CONVOLUTION = _operator("mkldnn._convolution_pointwise")
KEEP_STRIDE_ORDER = _operator("prims.inductor_force_stride_order")  # of a frozen graph's outputs


# Dynamo, while it traces a frame or has handed its graph to a back end.
def _output() -> Any:
    return InstructionTranslator.current_tx().output


def _backend_place() -> tuple[Any, str]:
    """Under DDP it is given the graph in parts, by a splitter that is made for each frame."""
    splitter = getattr(_output().compiler_fn, "__self__", None)
    is_split = hasattr(splitter, "backend_compile_fn")
    return (splitter, "backend_compile_fn") if is_split else (_output(), "compiler_fn")


def current_backend() -> Any:
    """What `torch.compile` has made of its `backend`, `mode` and `options`."""
    compiler = getattr(*_backend_place())
    return getattr(compiler, "_torchdynamo_orig_backend", compiler)


def replace_backend(backend: Callable[..., Any]) -> None:
    """For the graph that is being traced, and no other."""
    setattr(*_backend_place(), backend)


def inductor_options(backend: Any) -> dict[str, Any] | None:
    """None for any back end but the default one."""
    is_default = type(backend) is torch._TorchCompileInductorWrapper
    return {"freezing": config.freezing} | backend.config if is_default else None


def guard(holds: Callable[[], bool], failure: str) -> None:
    """The frame is compiled again unless it `holds`, which is asked after Dynamo's own guards."""

    def add(builder: Any, _: object) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(lambda _: holds(), [failure], None)

    install_guard(GlobalStateSource().make_guard(add))


class Held(NamedTuple):
    """A parameter or a buffer that a graph reads."""

    node: fx.Node
    tensor: Tensor
    source: Any

    @property
    def name(self) -> str:
        return str(self.source.name)


def held_tensors(module: Any, inputs: Sequence[Any]) -> list[Held]:
    """None where this is not the graph that Dynamo will call, as with the parts of a DDP model."""
    if module.graph is not _output().graph:
        return []
    found = [
        Held(node, value, source)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        if isinstance(value, Tensor) and (source := node._dynamo_source)
        if isinstance(value, nn.Parameter) or "._buffers[" in source.name
        if not has_free_symbols(node.meta["example_value"])
    ]
    for node in module.graph.find_nodes(op="get_attr"):
        value, source = getattr(module, node.target), module._param_name_to_source.get(node.target)
        if isinstance(value, Tensor) and source:
            found.append(Held(node, value, source))
    return found


def _root(source: Any) -> Any:
    return _root(source.base) if hasattr(source, "base") else source


def owner_of(held: Held) -> object:
    """The module that the frame was given and reaches it through, or else the frame's code.

    Dynamo allows a frame its recompiles anew for each such module that is guarded by identity.
    """
    output = _output()
    module = output.local_scope.get(getattr(_root(held.source), "local_name", None))
    return module if isinstance(module, nn.Module) else output.root_tx.f_code


def earlier_compiles() -> int:
    """Of this frame, since Dynamo was last reset."""
    compile_id: Any = CompileContext.current_compile_id()
    return int(compile_id.frame_compile_id or 0)


def make_constant(module: Any, held: Held) -> None:
    """Freezing takes a graph's attributes, and not its inputs. Dynamo then leaves that one out."""
    node, tensor, source = held
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    if isinstance(owner_of(held), nn.Module):
        install_guard(_root(source).make_guard(GuardBuilder.ID_MATCH))
    if node.op == "get_attr":
        return
    is_parameter = isinstance(tensor, nn.Parameter)
    (module.register_parameter if is_parameter else module.register_buffer)(node.name, tensor)
    module._param_name_to_source[node.name] = source
    with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
        attribute = module.graph.get_attr(node.name)
    attribute.meta["example_value"] = node.meta["example_value"]
    node.replace_all_uses_with(attribute)
    module.graph.erase_node(node)


def remaining_inputs() -> list[Any]:
    return list(_output().example_inputs())


def not_frozen() -> set[int]:
    """After a compile, the ids of the attributes that it reads at each call, as it writes them."""
    return set(map(id, TracingContext.get().params_flat or ()))


# Inductor.
def options_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Raises as the default back end does for those that it does not know."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset() -> None:
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def compile_with(
    rewrite: Callable[[fx.GraphModule, bool], Callable[[], None] | None],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    """`rewrite` gets each graph of aten's once it is frozen, and whether it goes channels-last.

    What it returns is called at each run of that graph.
    """

    turns_layouts = False  # gradients follow their forward graph, whoever serves its nodes

    def compile_graph(graph: fx.GraphModule, examples: Sequence[Any], **facts: Any) -> Any:
        nonlocal turns_layouts
        if config.cpp_wrapper or config.fx_wrapper:  # which cannot call Python
            return compile_fx_inner(graph, examples, **facts)
        if facts.get("layout_opt") is None:  # it follows from the nodes that we may take
            is_inference = facts.get("is_inference", False)
            with V.set_fake_mode(detect_fake_mode(examples)):
                choice = GraphLowering.decide_layout_opt(graph, is_inference=is_inference)
            facts["layout_opt"] = choice
        if facts.get("is_backward"):  # its inputs lie as the forward graph has left them
            for node, example in zip(
                graph.graph.find_nodes(op="placeholder"), examples, strict=True
            ):
                if isinstance(example, Tensor):
                    node.meta["val"] = example
        turns_layouts |= facts["layout_opt"]
        at_each_run = rewrite(graph, turns_layouts)
        compiled: Any = compile_fx_inner(graph, examples, **facts)
        if at_each_run:
            run = compiled.current_callable
            compiled.current_callable = lambda inputs: at_each_run() or run(inputs)
        return compiled

    # That cache is keyed before the rewrite. Inductor's own is keyed after it, and stays on.
    with functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(module, inputs, compile_graph, options)


keep_strides_that_are_read = enforce_as_strided_input_layout


@contextmanager
def on_real_tensors() -> Iterator[None]:
    with unset_fake_temporarily(), no_python_dispatcher(), torch_private.unobserved():
        yield


def is_frozen(tensor: object) -> bool:
    return getattr(tensor, "_is_frozen_param", False)


def as_frozen(tensor: Tensor) -> Tensor:
    """Inductor's cache then keeps none of it, and generated code is given this very object."""
    tensor._is_frozen_param = True  # type: ignore[attr-defined]
    return tensor


def hint(size: Any) -> int | None:
    """Its value in the call that is being compiled, which adds no guard. None if data decide it."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return None if value is None else int(value)


def is_open(size: Any) -> bool:
    return bool(has_free_symbols(size))


def expose(name: str, function: Callable[..., Any]) -> None:
    """To generated code, which is kept on disk, so the name must say all that it does."""
    setattr(extern_kernels, name, function)


class _Call(ir.ExternKernel):
    """Its function takes all the sizes and strides as one tuple, the operands, and `out`.

    It returns `out`, or a new tensor that lies alike where torch can only allocate its result.
    """

    given: Sequence[bool]
    out: Any

    def codegen(self, wrapper: Any) -> None:
        inputs: Any = self.inputs
        forms = (
            form for each in (*inputs, self.out) for form in (each.get_size(), each.get_stride())
        )
        key = wrapper.codegen_shape_tuple([size for form in forms for size in form])
        references = iter(self.codegen_args())
        operands = ", ".join(next(references) if is_given else "None" for is_given in self.given)
        call = f"{self.python_kernel_name}({key}, {operands}, out={self.out.codegen_reference()})"
        wrapper.writeline(f"{self.out.get_name()} = {call}")


class _IntoNew(_Call, ir.ExternKernelOut):
    out = property(lambda self: self)


class _OverLast(_Call, ir.ExternKernelAlloc):
    """Its last operand's memory takes the result, which spares the cache a tensor."""

    out = property(lambda self: self.inputs[-1])


def _is_last_to_read(node: Any) -> bool:
    """Whether its last operand is memory that only earlier calls of ours have read."""
    *others, last = node.args[0]
    if last is None or last in others or last.target is not node.target:
        return False
    return all(user.target is node.target and not node < user for user in last.users)


def lower_to_calls(
    operator: Any,
    strides_of: Callable[[str, int, Sequence[Any]], Sequence[Any] | None],
    may_overwrite: Callable[[str], bool],
) -> None:
    """For an operator of (operands, like, name), which becomes a call of what has that name.

    `strides_of` takes the name, an operand's place and its sizes. None lets it lie as it does.
    `may_overwrite` says whether that call's `out` may be its last operand.
    """

    def lay(operand: Any, name: str, place: int) -> Any:
        operand = ir.ExternKernel.realize_input(operand)
        if (strides := strides_of(name, place, operand.get_size())) is None:
            return ir.ExternKernel.require_stride1(operand)
        return ir.ExternKernel.require_exact_strides(operand, strides)

    def lower(operands: Sequence[Any], like: Any, name: str) -> Any:
        result, function = (node := V.graph.current_node).meta["val"], f"extern_kernels.{name}"
        inputs = [lay(each, name, place) for place, each in enumerate(operands) if each is not None]
        call: _Call
        if may_overwrite(name) and _is_last_to_read(node):
            nothing = ir.NoneLayout(device=result.device)
            call = _OverLast(nothing, inputs, python_kernel_name=function)
            call.mutation_outputs = [ir.MutationOutput(nothing, call.out, call)]
        else:
            sizes, strides = map(convert_shape_to_inductor, (result.shape, result.stride()))
            layout = ir.FixedLayout(result.device, result.dtype, sizes, strides)
            call = _IntoNew(layout, inputs, python_kernel_name=function)
        call.given = [each is not None for each in operands]
        return ir.TensorBox.create(call.out)

    register_lowering(operator, type_promotion_kind=None)(lower)
