"""The bodies of requests and answers, and the limits on them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from cubek.autotune.sweep.tuner import DEFAULT_TRIALS
from cubek.service import values
from cubek.service.values import (
    ProblemValue,
    ResultValue,
    ToolchainValue,
    TrialValue,
)

MAX_TEXT = 1000
MAX_TRIALS = 1000
MAX_CALLS = 2**53  # a client that reads JSON numbers as doubles still gets them exactly

JobState = Literal["queued", "running", "done", "failed", "cancelled"]
Name = Annotated[str, Field(pattern=f"^{values.NAME}$")]
Text = Annotated[str, Field(max_length=MAX_TEXT, pattern=r"^[^\x00]*$")]
Calls = Annotated[int, Field(ge=1, le=MAX_CALLS)]
Count = Annotated[int, Field(ge=1, le=1000)]  # of the rows to list
VersionNumber = Annotated[int, Field(ge=1, lt=2**31)]
Progress = Annotated[float, Field(ge=0, le=1), AfterValidator(lambda share: round(share, 3))]
_FEW = Field(min_length=1, max_length=1000)


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Failure(BaseModel):
    detail: str


class Lookup(Request):
    problem: ProblemValue
    device: Text | None = Field(None, description="Needed where the table holds several.")
    captured: bool = False
    deterministic: bool = False


class Found(BaseModel):
    blueprint: values.BlueprintValue
    match: Literal["exact", "nearest", "default"]
    version: int


class NewJob(Request):
    """What `cubek-tune problems --json` prints is one."""

    problems: Annotated[list[ProblemValue], _FEW]
    trials: int = Field(DEFAULT_TRIALS, ge=1, le=MAX_TRIALS)
    devices: list[Name] = Field([], max_length=64, description="Else each model with a worker.")
    calls: list[Calls] = Field([], description="For each problem. The most called go first.")
    labels: list[list[Text]] = Field([], description="For each problem.")
    ranges: list[Any] = Field([], description="Ignored: only the listed points are tuned.")
    skipped: list[Any] = Field([], description="Ignored.")

    @model_validator(mode="after")
    def _one_for_each_problem(self) -> Self:
        for name, items in (("calls", self.calls), ("labels", self.labels)):
            if len(items) not in (0, len(self.problems)):
                raise ValueError(f"{name} needs one item for each problem")
        return self


class Task(BaseModel):
    problem: ProblemValue
    device: str | None
    label: str
    state: JobState
    progress: Progress
    new_trials: int = Field(description="Measured for this task; stored ones are not repeated.")
    failures: int
    error: str | None


class JobSummary(BaseModel):
    id: str
    state: JobState
    progress: Progress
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
    misses: Annotated[list[Miss], _FEW]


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


class History(BaseModel):
    served: int
    versions: list[Version]


class Hold(Request):
    version: VersionNumber | None = Field(description="Null serves the newest again.")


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
    hardware: values.HardwareValue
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
    progress: Progress = 0.0
    trial: TrialValue | None = None


class Ending(Request):
    """With neither field, the task goes back to the queue and no try is counted."""

    result: ResultValue | None = None
    error: Text | None = None
