"""The time that `cubek-tune engine` takes for all 18 token counts of Qwen3-30B-A3B in bf16.

    python -m benchmarks.gpu.engine [--device stand-in]

It needs vLLM or SGLang, and tunes each that is installed. The command runs as a user would give
it, from empty caches. If it is stopped, a later run resumes it, and the seconds add up.
"""

import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.gpu.check import save
from benchmarks.gpu.race import Piece, argument_parser
from benchmarks.gpu.reports import Figure, Rows
from benchmarks.gpu.stages import engines_here
from benchmarks.gpu.tuning import CUBEK_TUNE, ROOT
from cubek.core.codec import Json
from cubek.db.store import Store

REQUIRED_S = 15 * 60
MODEL = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
TINY = MODEL | {
    "hidden_size": 128,
    "moe_intermediate_size": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


def figures(rows: Rows) -> list[Figure]:
    found = []
    for engine, row in rows.items():
        name, seconds = f"{engine}, {len(row['gains'])} token counts", {engine: row["seconds"]}
        found.append(Figure.geomean(name, seconds, REQUIRED_S, in_seconds=True))
        found.append(Figure.geomean(f"{engine}, tuned over its default", row["gains"], None))
    return found


def measure(piece: Piece, engine: str) -> Json:
    # A store of its own, since an engine's results have no place in the card's table.
    (folder := piece.folder / engine).mkdir(exist_ok=True)
    model, store = folder / "config.json", folder / "store.db"
    save(model, dict(MODEL if piece.is_real else TINY))
    command = [*CUBEK_TUNE, "engine", engine, str(model), "-o", str(folder / "tuned")]
    command += ["--device", piece.device.name, "--db", str(store), "--trials", str(piece.trials)]
    command += [] if piece.is_real else ["--tokens", "1,16"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "triton")}
    start, spent = time.monotonic(), piece.report.setdefault("seconds", {})
    try:
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
    finally:
        spent[engine] = round(spent.get(engine, 0) + time.monotonic() - start, 1)
        piece.report.setdefault("tried", {})[engine] = str(Store(store).trial_states())
    results = Store(store).table().entries
    return {
        "seconds": spent[engine],
        "fewest_trials": min(each.trials for each in results),
        "gains": {
            str(each.problem): each.vendor.time_us / each.winner(captured=True).timing.time_us
            for each in results
        },
    }


def main() -> int:
    given = argument_parser(__doc__, minutes=40).parse_args()
    if not (engines := engines_here()):
        return 1
    piece = Piece("engine", given, figures)
    piece.measure({x: x for x in engines}, partial(measure, piece), lambda name: piece.trials)
    print(f"On {piece.report['cores']} cores:")
    return piece.finish("CUDA graphs, and the engine's compiled extensions")


if __name__ == "__main__":
    sys.exit(main())
