"""A quantized weight's call, from a capture to a bundle that serves it, and the report."""

from dataclasses import replace

import pytest
import torch

import cubek
from cubek.db.store import Store
from cubek.kernels.discovery import current_toolchain
from tests.cli.commands import call
from tests.runtime.conftest import fresh_runtime  # noqa: F401
from tests.runtime.fused_operands import INT4_LAYER, assert_rounds, int4_layer

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("single_threaded")]


def test_it_is_captured_swept_bundled_served_and_reported(tmp_path, monkeypatch):
    shapes, db, bundle, page = (tmp_path / n for n in ("shapes.toml", "a.db", "tuned", "a.html"))
    x, weight = int4_layer()
    with cubek.capture() as seen:
        cubek.linear(x, weight)
    assert seen.calls == {INT4_LAYER: 1}
    seen.write(shapes)

    swept = call("cubek-tune sweep --trials 2 --no-vendor --json", shapes, "--db", db).json
    (won,) = swept["results"]
    assert (won["problem"], won["strategy"]) == (INT4_LAYER.to_json(), "cpu_packed")
    (result,) = Store(db).table().entries
    Store(db).put_result(replace(result, contended=False))  # whatever else this machine runs

    assert not call("cubek-tune export --compiled --json", bundle, "--db", db).json["bundle"][
        "left_out"
    ]
    assert call("cubek-tune report -o", page, "--db", db).status == 0
    assert "matmul bf16, int4 weights" in page.read_text() and str(INT4_LAYER) in page.read_text()

    monkeypatch.setenv("CC", "no-such-compiler")
    current_toolchain.cache_clear()
    cubek.use(bundle)
    for rows in (x, x[:3]):
        exact = rows.double() @ weight.dequantize(torch.float64).t()
        assert_rounds(cubek.linear(rows, weight), exact, x.dtype)
    assert (cubek.stats().exact, cubek.stats().nearest) == (1, 1)
    options = "--dtype bf16 --weight-format int4 --group-size 32 --zero-points true --json"
    run = call(f"cubek-run matmul 4x48x96 --device cpu {options} --table", bundle).json
    assert (run["match"], run["strategy"]) == ("exact", "cpu_packed")
