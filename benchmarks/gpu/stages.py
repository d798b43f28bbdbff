"""All that a card should run, in order of value: each stage's command, and how to read its end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from benchmarks.gpu.check import STEPS
from benchmarks.gpu.reports import UNFINISHED, read, short_rows
from cubek.core.codec import Json
from cubek.core.errors import InputError
from cubek.core.hardware import Hardware
from cubek.core.trial import State
from cubek.core.types import TYPES
from cubek.db.store import Store
from cubek.ops.engine.installed import installed
from cubek.ops.engine.problem import ENGINES


class Ending(StrEnum):
    DONE = "done"
    FAILED = "failed"
    UNFINISHED = "unfinished"
    NOT_NEEDED = "not needed"


@dataclass(frozen=True)
class Stage(ABC):
    name: str
    command: tuple[str, ...]  # a module, and its arguments but for `--minutes`
    report: Path

    @property
    def group(self) -> str:
        """What `--only` calls it."""
        return self.name.partition("-")[0]

    def is_needed(self) -> bool:
        return True

    @abstractmethod
    def ending(self, code: int) -> Ending:
        """Of a process that exited by itself."""

    @abstractmethod
    def progress(self) -> object:
        """Changes whenever the stage keeps something that it need not do again."""

    @abstractmethod
    def faults(self) -> list[str]: ...

    @abstractmethod
    def wrong_results(self) -> list[str]: ...


@dataclass(frozen=True)
class CheckStep(Stage):
    step: str

    def _found(self) -> Json:
        """A step that was killed has left only what it had found so far."""
        cut_short = read(self.report.with_suffix(".step.json"))
        return cut_short or dict(read(self.report).get("steps", {}).get(self.step, {}))

    def ending(self, code: int) -> Ending:
        if read(self.report).get("steps", {}).get(self.step, {}).get("late"):
            return Ending.UNFINISHED
        return Ending.FAILED if code else Ending.DONE

    def progress(self) -> object:
        return len(self._found().get("trials", ()))

    def _trials(self, *states: State) -> list[str]:
        return [
            "{problem}: {blueprint}: {state}: {detail}".format(**trial)
            for trial in self._found().get("trials", ())
            if trial["state"] in states
        ]

    def faults(self) -> list[str]:
        return self._trials(*(state for state in State if state != State.OK))

    def wrong_results(self) -> list[str]:
        found = self._found()
        swept = [
            f"{row['problem']}: {failure}"
            for row in found.get("results", ())
            for failure in row["failures"]
            if State.WRONG_RESULT in failure
        ]
        last_words = (found.get("fault") or "").splitlines()[-1:]
        claims = [line for line in last_words if "to be right" in line]
        return self._trials(State.WRONG_RESULT) + swept + claims


@dataclass(frozen=True)
class Benchmark(Stage):
    title: str

    def ending(self, code: int) -> Ending:
        return {0: Ending.DONE, UNFINISHED: Ending.UNFINISHED}.get(code, Ending.FAILED)

    def _faulty(self) -> dict[str, Json]:
        return {n: row for n, row in read(self.report).get("rows", {}).items() if "fault" in row}

    def progress(self) -> object:
        rows = read(self.report).get("rows", {})
        stamps = {name: (row.get("trials"), row.get("round")) for name, row in rows.items()}
        store = Store(self.report.with_name("store.db"))
        return stamps, store.trial_states(), {e.problem: e.trials for e in store.table().entries}

    def faults(self) -> list[str]:
        rows = [f"{name}: {row['fault'].splitlines()[-1]}" for name, row in self._faulty().items()]
        return rows + list(read(self.report).get("sweep_errors", ()))

    def wrong_results(self) -> list[str]:
        wrong = {name: row for name, row in self._faulty().items() if row["wrong"]}
        return [f"{name}: {row['fault'].splitlines()[-1]}" for name, row in wrong.items()]


@dataclass(frozen=True)
class FurtherRound(Benchmark):
    def is_needed(self) -> bool:
        return bool(short_rows(read(self.report)))


def engines_here() -> list[str]:
    """Where there is none that we can drive, it says why."""
    found, reasons = [], []
    for engine in ENGINES:
        try:
            found.append(installed(engine).engine)
        except InputError as error:
            reasons.append(str(error).partition(";")[0])
    if not found:
        remedy = "give GPU_PYTHON an engine's Python, and RESULTS another folder"
        print(f"engine: skipped. {'. '.join(reasons)}. To run it, {remedy}.", flush=True)
    return found


@dataclass(frozen=True)
class EngineTuning(Benchmark):
    def is_needed(self) -> bool:
        return bool(engines_here())

    def progress(self) -> object:
        return read(self.report).get("tried")


def stages(
    device: str, hardware: Hardware, results: Path, work: Path, rounds: int, moe_times: Path | None
) -> list[Stage]:
    def check_step(step: str) -> Stage:
        # A report's last suffix is dropped to name the table, which "sweep" leaves for "serve".
        report = work / "check" / ("sweep.served" if step == "serve" else f"{step}.json")
        flags = "--only", step, "--resume", "--device", device, "--report", str(report)
        return CheckStep(f"check-{step}", ("benchmarks.gpu.check", *flags), report, step)

    def benchmark(name: str, title: str, module: str, *arguments: str) -> Benchmark:
        flags = "--device", device, "--folder", str(results)
        command = (f"benchmarks.gpu.{module}", *arguments, *flags)
        return Benchmark(name, command, work / f"{name}.json", title)

    main_job = [
        benchmark("matmul", "Llama-3-8B's matmuls in bf16, beside cuBLAS", "matmul"),
        benchmark("conv", "ResNet-50's layers, beside cuDNN", "conv"),
    ]
    if any(TYPES[name].has_short_sums for name in TYPES.keys() & hardware.features):
        title = "Llama-3-8B's matmuls in fp8, beside cuBLASLt"
        main_job.append(benchmark("fp8", title, "matmul", "--fp8"))
    title = "Llama-3-8B's decode in int4, beside bf16 cuBLAS and torch's int4 call"
    main_job.append(benchmark("int4", title, "formats", "int4"))
    if hardware.arch == "sm_90":  # torch has block scales nowhere else
        title = "Llama-3-8B's matmuls in block-scaled fp8, beside torch's scaled matmul"
        main_job.append(benchmark("block_fp8", title, "formats", "block_fp8"))
    recorded = ("--moe-times", str(moe_times.resolve())) if moe_times else ()
    title = "Layers of experts, beside F.grouped_mm's"
    main_job.append(benchmark("experts", title, "experts", *recorded))
    further: list[Stage] = [
        FurtherRound(f"{s.name}-round{n}", (*s.command, "--round", str(n)), s.report, s.title)
        for n in range(1, rounds + 1)
        for s in main_job
    ]
    return [
        *map(check_step, STEPS),
        *main_job,
        # Before any further round, since tuners are compared at their default effort.
        benchmark("tuners", "The bf16 matmuls, beside other tuners", "tuners"),
        *further[: len(main_job)],
        benchmark("llama", "Llama-3-8B's decode step", "steps", "llama", "--deepen"),
        benchmark("next_shape", "Tuning one more shape", "next_shape"),
        benchmark("resnet", "ResNet-50's training step", "steps", "resnet", "--deepen"),
        EngineTuning(**vars(benchmark("engine", "An engine's files for Qwen3-30B-A3B", "engine"))),
        *further[len(main_job) :],
    ]
