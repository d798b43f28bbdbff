"""The bodies of requests and answers."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cubek.autotune.sweep.tuner import DEFAULT_TRIALS
from cubek.service.limits import MAX_CALLS, MAX_PROBLEMS, MAX_TRIALS
from cubek.service.values import (
    NAME,
    BlueprintValue,
    HardwareValue,
    ProblemValue,
    ResultValue,
    ToolchainValue,
    TrialValue,
)

MAX_VERSION = 2**31 - 1
MAX_TEXT = 1000

JobState = Literal["queued", "running", "done", "failed", "cancelled"]


def _within(limit: int, what: str) -> BeforeValidator:
    """It runs before any item is read, and its message names the limit."""

    def check(value: Any) -> Any:
        count = len(value) if isinstance(value, list) else value
        if isinstance(count, int) and count > limit:
            raise ValueError(f"the limit is {limit:,} {what}")
        return value

    return BeforeValidator(check)


Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Text = Annotated[str, Field(max_length=MAX_TEXT, pattern=r"^[^\x00]*$")]
Calls = Annotated[int, Field(ge=1, le=MAX_CALLS)]
Share = Annotated[float, Field(ge=0, le=1)]
Trials = Annotated[int, Field(ge=1, le=MAX_TRIALS), _within(MAX_TRIALS, "trials a problem")]
_FEW = Field(min_length=1, max_length=MAX_PROBLEMS)
_COUNTED = _within(MAX_PROBLEMS, "problems a request")


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Failure(BaseModel):
    detail: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Lookup(Request):
    problem: ProblemValue
    device: Text | None = Field(None, description="Needed where the table holds several.")
    captured: bool = False
    deterministic: bool = False


class Found(BaseModel):
    blueprint: BlueprintValue
    match: Literal["exact", "nearest", "default"]
    version: int


class NewJob(Request):
    """What `cubek-tune problems --json` prints is one."""

    problems: Annotated[list[ProblemValue], _FEW, _COUNTED]
    trials: Trials = DEFAULT_TRIALS
    devices: list[Name] = Field([], max_length=64, description="Else each model with a worker.")
    calls: list[Calls] = Field([], description="For each problem. The most called go first.")
    labels: list[list[Text]] = Field([], description="For each problem.")
    ranges: list[Any] = Field([], description="Ignored: only the listed points are tuned.")
    skipped: list[Any] = Field([], description="Ignored.")

    @model_validator(mode="after")
    def _one_for_each_problem(self) -> Self:
        for name, values in (("calls", self.calls), ("labels", self.labels)):
            if len(values) not in (0, len(self.problems)):
                raise ValueError(f"{name} needs one item for each problem")
        return self


class Task(BaseModel):
    problem: ProblemValue
    device: str | None
    label: str
    state: JobState
    progress: float
    new_trials: int = Field(description="Measured for this task; stored ones are not repeated.")
    failures: int
    error: str | None


class JobSummary(BaseModel):
    id: str
    state: JobState
    progress: float
    trials: int
    origin: str = Field(description="`request`, or `misses` for one that the service made.")
    created_at: float
    problems: int
    label: str


class Job(JobSummary):
    tasks: list[Task]


class Miss(Request):
    device: Name
    problem: ProblemValue
    calls: Calls


class MissReport(Request):
    misses: Annotated[list[Miss], _FEW, _COUNTED]


class MissReceipt(BaseModel):
    accepted: int
    refused: int = Field(description="Too large, or of a kind that cannot be tuned.")


class KnownMiss(Miss):
    queued: bool
    seen_at: float


class Version(BaseModel):
    version: int
    created_at: float
    entries: int
    changed: int
    held: bool


class Versions(BaseModel):
    served: int
    versions: list[Version]


class Hold(Request):
    version: Annotated[int, Field(ge=1, le=MAX_VERSION)] | None = Field(
        description="Null serves the newest again."
    )


class Worker(BaseModel):
    name: str
    device: str
    toolchain: ToolchainValue
    seen_at: float
    alive: bool
    problem: ProblemValue | None


class Applicant(Request):
    worker: Name
    name: Text
    hardware: HardwareValue
    toolchain: ToolchainValue


class Evidence(BaseModel):
    problem: ProblemValue
    toolchain: ToolchainValue
    trials: list[TrialValue]


class Lease(BaseModel):
    id: str
    seconds: float
    problem: ProblemValue
    trials: int
    results: list[ResultValue] = Field(description="The problem's own, the newest first.")
    nearby: list[ResultValue]
    evidence: list[Evidence]


class Heartbeat(Request):
    progress: Share = 0.0
    trial: TrialValue | None = None


class Ending(Request):
    """With neither field, the task goes back to the queue and no try is counted."""

    result: ResultValue | None = None
    error: Text | None = None
