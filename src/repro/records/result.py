"""A whole run, as `result.json` holds it."""

import json
from pathlib import Path
from typing import Literal

from pydantic import ValidationError, computed_field

from repro.errors import InputError
from repro.records.base import Record, Seconds, Text, Value
from repro.records.exhibits import Figure, Table
from repro.records.trial import Failure, Trial

FORMAT = 1
MAX_BYTES = 64 * 2**20

Verdict = Literal["reproduced", "not reproduced", "inconclusive", "needs CUDA"]


class Case(Record):
    """What a notebook's metadata declares."""

    name: Text
    title: Text
    thread: Text = ""
    url: Text = ""
    causes: list[Text] = []


class Environment(Record):
    system: Text
    python: Text
    cpu: Text
    cores: float
    memory_bytes: int
    container_memory_bytes: int | None = None
    container_cores: float | None = None
    dev_shm_bytes: int | None = None
    open_files_limit: int | None = None
    huge_pages: Text | None = None
    gpus: list[Text] = []
    # Settings that change threading or allocation, where they are set.
    variables: dict[str, Text] = {}
    # As the measured processes imported them.
    versions: dict[str, Text] = {}

    @property
    def usable_memory_bytes(self) -> int:
        return self.container_memory_bytes or self.memory_bytes


class Variant(Record):
    """One named pipeline, and a trial for each repeat."""

    name: Text
    step: Text = ""
    trials: list[Trial] = []

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome == "finished"]


class Comparison(Record):
    title: Text
    variants: list[Variant]

    def __getitem__(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        raise KeyError(f"no variant {name!r} among {[variant.name for variant in self.variants]}")


class Claim(Record):
    claim: Text
    verdict: Verdict
    evidence: Text


class Finding(Record):
    cause: Text
    evidence: Text
    advice: Text
    culprit: Text = ""
    cost_s: Seconds | None = None
    predicted_epoch_s: Seconds | None = None
    fix: Text = ""
    notebook: Text = ""


class Result(Record):
    format: int = FORMAT
    status: Literal["complete", "failed", "interrupted"] = "interrupted"
    failure: Failure | None = None
    case: Case
    started: Text
    duration_s: Seconds = 0
    # The verdict, as a few labelled lines: {"Symptom": ..., "Cause": ..., "Fix": ...}.
    summary: dict[Text, Text] = {}
    claims: list[Claim] = []
    findings: list[Finding] = []
    fix: Text = ""
    data: Text = ""
    # Until a run says that its data are synthetic, they are taken to be the user's own.
    synthetic: bool = False
    stand_ins: list[Text] = []
    limits: list[Text] = []
    rerun: Text = ""
    rerun_synthetic: Text = ""
    parameters: dict[str, Value] = {}
    environment: Environment
    tables: list[Table] = []
    figures: list[Figure] = []
    comparisons: list[Comparison] = []

    @property
    def trials(self) -> list[Trial]:
        return [t for each in self.comparisons for one in each.variants for t in one.trials]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def peak_pss_bytes(self) -> int | None:
        return max((t.peak.pss_bytes for t in self.trials if t.peak), default=None)


def load_result(path: Path) -> Result:
    """Read a run's folder or its `result.json`, which may come from a stranger."""
    file = path / "result.json" if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"can't read {file}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{file} is larger than a result can be ({MAX_BYTES >> 20} MiB)")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from error
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{file} is not a loader-repro result: it has no format number")
    if version > FORMAT:
        raise InputError(
            f"{file} has format {version}, and this release reads up to {FORMAT}: "
            "upgrade loader-repro"
        )
    try:
        return Result.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{file} is broken at {where!r}: {first['msg']}") from error
