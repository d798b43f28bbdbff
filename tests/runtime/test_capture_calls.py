"""`cubek.capture` in one process. What serving asks for is the oracle."""

import os
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import cubek
from cubek import ConvProblem, MatmulProblem
from cubek.runtime.intercept import hooks, recorder
from cubek.workloads.sources import read_source
from tests.runtime.tables import PROBLEM, cpu_blueprint, cpu_table_for_any_shape, table_of

pytestmark = pytest.mark.torch


def trained(*shape, **options):
    return torch.randn(*shape, **options).requires_grad_()


def layers(matmul, linear, conv1d, conv2d):
    last = torch.channels_last
    outputs = [
        linear(trained(2, 3, 8), trained(5, 8), trained(5)),
        linear(torch.randn(4, 8, dtype=torch.bfloat16), trained(6, 8, dtype=torch.bfloat16)),
        matmul(trained(2, 3, 4, 8), trained(2, 3, 7, 8).mT),
        matmul(torch.randn(4, 9)[:, 1:], torch.randn(8, 4)),
        matmul(torch.randn(4, 8), torch.randn(8)),
        conv1d(trained(2, 4, 9), trained(6, 2, 3), None, 2, 1, 1, 2),
        conv2d(trained(2, 3, 8, 8), trained(4, 3, 3, 3), trained(4), 1, 1),
        conv2d(torch.randn(2, 4, 6, 6).to(memory_format=last), trained(8, 4, 3, 3)),
        conv2d(torch.randn(3, 5, 5), torch.randn(4, 3, 1, 1)),
    ]
    with torch.autocast("cpu"):
        outputs.append(linear(torch.randn(3, 16), torch.randn(2, 16), torch.randn(2)))
    for y in outputs:
        if y.requires_grad:
            y.backward(torch.randn_like(y))


BY_TORCH = (torch.matmul, functional.linear, torch.conv1d, torch.conv2d)
BY_CUBEK = (cubek.matmul, cubek.linear, cubek.conv1d, cubek.conv2d)


@pytest.mark.parametrize("calls", [BY_TORCH, BY_CUBEK], ids=["torch", "cubek"])
def test_it_sees_what_serving_asks_for(calls):
    cubek.use(table_of("cpu", MatmulProblem(4096, 4096, 4096), cpu_blueprint()))
    layers(*BY_CUBEK)
    asked = cubek.stats().misses
    with cubek.capture() as seen:
        layers(*calls)
        layers(*calls)
    assert len(asked) == 20
    assert seen.calls == {problem: 2 * count for problem, count in asked.items()}
    assert not seen.skipped


def test_calls_that_our_kernels_serve_count_once(runs):
    cubek.use(cpu_table_for_any_shape())
    a, b = trained(8, 16), trained(16, 24)
    cubek.matmul(a, b)
    runs.clear()
    with cubek.capture() as seen:
        cubek.matmul(a, b).backward(torch.ones(8, 24))
        cubek.linear(a.detach(), torch.ones(3, 16), torch.ones(3), "relu")
    fused = MatmulProblem(8, 3, 16, b_layout="col", epilogue="bias_relu")
    assert len(runs) == 3
    assert seen.calls == dict.fromkeys([*(run.problem for run in runs), fused], 1)


def test_a_broadcast_gradient_counts_as_the_copy_that_torch_multiplies():
    with cubek.capture() as seen:
        (trained(8, 16) @ torch.ones(16, 24)).sum().backward()
    assert seen.calls == {PROBLEM: 1, MatmulProblem(8, 16, 24, b_layout="col"): 1}


def test_fused_fast_paths_threads_and_out_variants_are_seen():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8)

    @torch.inference_mode()
    def work():
        results.append(layer(x))
        torch.mm(torch.ones(8, 16), torch.ones(16, 24), out=torch.empty(8, 24))

    def in_a_thread():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    results = []
    in_a_thread()
    with cubek.capture() as seen:
        in_a_thread()
    assert torch.equal(*results)
    assert seen.calls[MatmulProblem(6, 16, 8, b_layout="col", epilogue="bias_relu")] == 1
    assert seen.calls[PROBLEM] == 1


def test_eight_bit_products_are_seen():
    a, b, one = torch.ones(32, 16), torch.ones(48, 16).t(), torch.tensor(1.0)
    fp8 = torch.float8_e4m3fn
    with cubek.capture() as seen:
        torch._int_mm(a.to(torch.int8), b.to(torch.int8))
        torch._scaled_mm(a.to(fp8), b.to(fp8), one, one, out_dtype=torch.bfloat16)
    assert seen.calls == {
        MatmulProblem(32, 48, 16, "int8", b_layout="col"): 1,
        MatmulProblem(32, 48, 16, "fp8", b_layout="col", scaling="tensor"): 1,
    }


def test_products_of_torchs_packed_weights_are_seen():
    x, aten = torch.ones(3, 64, dtype=torch.bfloat16), torch.ops.aten
    nibbles = aten._convert_weight_to_int4pack_for_cpu(torch.ones(48, 64, dtype=torch.int32), 1)
    with cubek.capture() as seen:
        aten._weight_int8pack_mm(x, torch.ones(48, 64, dtype=torch.int8), x.new_ones(48))
        aten._weight_int4pack_mm_for_cpu(x, nibbles, 32, x.new_ones(2, 48, 2))
    int4 = MatmulProblem(3, 48, 64, "bf16", weight_format="int4", group_size=32, zero_points=True)
    assert seen.calls == {MatmulProblem(3, 48, 64, "bf16", weight_format="int8"): 1, int4: 1}
    read, _ = hooks.READERS["_weight_int4pack_mm"]  # which only a card has
    tiles = torch.ones(6, 2, 32, 1, dtype=torch.int32)
    assert read(x, tiles, 32, x.new_ones(2, 48, 2)).problems(on_gpu=True) == [int4]


def test_what_no_problem_describes_is_reported_and_what_never_ran_is_not():
    with cubek.capture() as seen:
        torch.ones(2, 2).double() @ torch.ones(2, 2).double()
        torch.conv_transpose1d(torch.ones(1, 2, 4), torch.ones(2, 2, 3), None, 1, 0, 1, 1, 2)
        torch.ones(2, 2, device="meta") @ torch.ones(2, 2, device="meta")
        torch.ones(0, 2) @ torch.ones(2, 2)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            torch.ones(2, 3) @ torch.ones(2, 3)
    assert not seen.calls
    assert seen.skipped == {
        "our kernels do not take torch.float64": 1,
        "our kernels need an output_padding that is smaller than the stride": 1,
    }


def test_captures_nest_and_leave_nothing_behind(tmp_path):
    a, b, before = torch.ones(8, 16), torch.ones(16, 24), dict(os.environ)
    with pytest.raises(KeyError), cubek.capture() as outer:
        with cubek.capture() as inner:
            a @ b
            (recorder.attachments() / "arguments.bin").write_text("kept")
        a @ b
        torch.conv2d(torch.ones(1, 2, 4, 4), torch.ones(2, 2, 3, 3))
        raise KeyError
    a @ b
    assert inner.calls == {PROBLEM: 1}
    assert outer.calls == {PROBLEM: 2, ConvProblem((1, 2, 4, 4), (2, 2, 3, 3)): 1}
    assert dict(os.environ) == before
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")

    outer.write(tmp_path / "shapes.toml")
    works = read_source(str(tmp_path / "shapes.toml"))
    assert {work.problem: work.calls for work in works} == outer.calls
    assert (tmp_path / "shapes.attachments" / "arguments.bin").read_text() == "kept"


def test_more_problems_than_one_spool_file_holds():
    problems = [MatmulProblem(m, 2, 2) for m in range(1, 600)]
    with cubek.capture() as seen:
        for problem in problems * 2:
            recorder.record(problem)
    assert seen.calls == dict.fromkeys(problems, 2)


def test_problems_with_equal_calls_are_in_order_of_size():
    with cubek.capture() as seen:
        for rows in (100, 9, 20):
            torch.randn(rows, 4) @ torch.randn(4, 4)
    assert [problem.m for problem in seen.calls] == [9, 20, 100]
