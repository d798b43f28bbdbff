"""Results, tables and bundles from before an edit, in a real copy of the package after it."""

import json
from dataclasses import replace

import pytest

import cubek
from cubek import ConvProblem, MatmulProblem, Table
from cubek.kernels import selection
from cubek.kernels.discovery import find_device
from tests.cli.commands import call, one_thread
from tests.cpu.gemm_cases import needs_vectors
from tests.freshness.edited_tree import Tree
from tests.gpu.blueprints import sized
from tests.runtime.exported import export_bundle
from tests.runtime.locked_server import serve_locked
from tests.runtime.tables import result

pytestmark = [pytest.mark.torch, needs_vectors]

DEPTHWISE = ConvProblem((1, 8, 8, 8), (8, 1, 3, 3), groups=8)

_USE = """
import json, os, sys, warnings
from pathlib import Path
import cubek
from tests.cli.commands import call
from tests.freshness.test_edited_installation import DEPTHWISE

def served(source):
    cubek.use(source)
    with warnings.catch_warnings(action="ignore"):
        return [cubek.explain(each).served for each in (cubek.MatmulProblem(8, 24, 16), DEPTHWISE)]

folder, seen = Path(sys.argv[1]), {}
seen["show"] = [bool(each["stale"]) for each in call("cubek-tune show --json").json["results"]]
seen["report"] = call("cubek-tune report --json -o", folder / "r.html").json["devices"][0]["stale"]
seen["store"] = served(None)
seen["sweep"] = call("cubek-tune sweep --matmul 8x24x16 --trials 2 --no-vendor --json").json
os.environ["CC"] = "no-such-compiler"
seen["bundle"] = served(folder / "bundle")
print(json.dumps(seen))
"""


def fingerprinted(device, problem, blueprint):
    entry = result(device.hardware, problem, blueprint)
    finalist = replace(
        entry.finalists[0], fingerprint=selection.fingerprint(device, problem, blueprint)
    )
    return replace(entry, finalists=(finalist,))


def test_an_edit_to_depthwise_leaves_a_swept_product_fresh_everywhere(tmp_path):
    from cubek.db.store import Store

    with one_thread():
        assert call("cubek-tune sweep --matmul 8x24x16 --trials 2 --no-vendor").status == 0
        cpu = find_device("cpu")
        Store().put_result(
            fingerprinted(cpu, DEPTHWISE, selection.infer(cpu, DEPTHWISE, "cpu_depthwise"))
        )
        assert call("cubek-tune export --compiled", tmp_path / "bundle").status == 0
    tree = Tree(tmp_path / "edited")
    tree.replace("ops/conv/cpu/depthwise.c", "return step == 1 &&", "return step < 2 &&")
    tree.replace("kernels/cpu/gemm.h", "// C = A * B", "// Reworded: C = A * B")
    seen = tree.run(_USE, tmp_path)
    assert [each["new_trials"] for each in seen.pop("sweep")["results"]] == [0]
    kinds = ["exact", "stale"]
    assert seen == {"show": [False, True], "report": 1, "store": kinds, "bundle": kinds}


@pytest.mark.triton
def test_a_gpu_bundle_of_another_source_serves_with_no_compiler(tmp_path):
    device, problem = find_device("stand-in"), MatmulProblem(16, 32, 64, "fp16")
    entry = fingerprinted(device, problem, sized(device, problem, "matmul_pipelined"))
    entry = replace(entry, toolchain=replace(entry.toolchain, source="older"))
    export_bundle(Table([device.hardware], [entry]), bundle := tmp_path / "tuned")
    manifest = json.loads((bundle / "bundle.json").read_text())
    build = manifest["builds"]["stand-in"]
    build["source"] = "older"
    # As if its forms had since gained a field, which renames a variant and changes no code.
    build["files"] = {
        key.replace(" ", " old ", key.count(" ") == 1): names
        for key, names in build["files"].items()
    }
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    step = {"table": bundle, "device": "stand-in", "products": [(16, 32, 64, "fp16", "row")]}
    served = {"ours": [16], "right": True, "warnings": [], "refused": []}
    assert serve_locked(tmp_path / "home", [step]) == [served]
    assert cubek.load(bundle).entries == (entry,)
