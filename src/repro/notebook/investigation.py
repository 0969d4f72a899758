"""The object that a notebook measures through, and that gathers its run's record."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from repro.analysis.diagnosis import diagnose
from repro.analysis.metrics import Metric
from repro.analysis.rounds import Question, stages
from repro.analysis.tables import DEFAULT_METRICS, comparison_table, outcome, typical
from repro.inputs.store import working_folder
from repro.measure.pipeline import Pipeline
from repro.measure.trials import Bench
from repro.notebook import display
from repro.notebook.setting import Setting
from repro.probe.facts import WITH_VARIABLE
from repro.records import Claim, Comparison, Figure, Finding, Panel, Table, Trial, Variant, Verdict
from repro.report import figures, pages, text
from repro.report.folder import new_folder, save_result, scrubbed, what_to_post, write_run
from repro.runner.cases import with_notebooks
from repro.runner.run import RUN_VARIABLE

_T = TypeVar("_T")
# One for the kernel, so that running the first cells again does not import everything again.
_bench = Bench()


def _put(items: list[_T], new: _T, key: str) -> None:
    """Add, or replace what an earlier run of the same cell added."""
    keys = [getattr(item, key) for item in items]
    at = keys.index(getattr(new, key)) if getattr(new, key) in keys else len(items)
    items[at : at + 1] = [new]


class Investigation(Setting):
    """`case = Investigation("name", globals())`, in the cell after the parameters.

    Each method shows its result under the cell, and adds it to the report. `start_method` holds for
    workers started in a cell, and for each pipeline that does not name its own.
    """

    def __init__(
        self, name: str, namespace: dict[str, Any], start_method: str | None = None
    ) -> None:
        super().__init__(name, namespace)
        multiprocessing.set_start_method(start_method, force=True)
        self.repeats: int = self.value("repeats", 1, 3, 3)
        self._start_s = time.monotonic()
        # Under `repro run`, the runner makes the folder and has the last word on the status.
        self._managed = RUN_VARIABLE in os.environ
        self._folder = Path(os.environ[RUN_VARIABLE]) if self._managed else None
        if "JPY_SESSION_NAME" in os.environ and not self._managed:
            self.limit("This run was interactive: its cells may differ from the saved notebook's.")
        _bench.template({})

    def _run_folder(self) -> Path:
        if not self._folder:
            self._folder = new_folder(working_folder() / "results", self.result.case.name)
        return self._folder

    def _save(self) -> None:
        self.result.duration_s = time.monotonic() - self._start_s
        for trial in self.result.trials:
            self.result.environment.versions.update(trial.versions)
        save_result(self._run_folder(), self.result, self.scrub)

    def compare(
        self,
        title: str,
        variants: Mapping[str, Pipeline | Callable[[], Iterable[Any]]],
        *,
        show: Sequence[Metric] = DEFAULT_METRICS,
        against: str | Mapping[str, str] | None = None,
        main: bool = False,
        repeats: int | None = None,
        settle: Iterable[Question] = (),
        **options: Any,
    ) -> Comparison:
        """Measure named pipelines, and show a table of the metrics in `show` (none, if empty).

        A plain function stands for `Pipeline(function, **options)`. `against` and `main` are those
        of `comparison_table`. Each item of `settle` is a function that gives a verdict, and the
        names of the variants that it takes. While that is inconclusive, they get further rounds.
        """
        pipelines = {
            name: one if isinstance(one, Pipeline) else Pipeline(one, **options)
            for name, one in variants.items()
        }
        comparison, repeats = Comparison(title=title, variants=[]), repeats or self.repeats
        _put(self.result.comparisons, comparison, "title")
        progress = display.Progress(len(pipelines) * repeats)
        try:
            for names, rounds in stages(comparison, list(pipelines), repeats, list(settle)):
                chosen = {name: pipelines[name] for name in names}
                if rounds > repeats:
                    progress.extend(sum(rounds - len(comparison[name].trials) for name in names))
                for variant in _bench.interleave(chosen, comparison, rounds):
                    progress.advance(self.scrub(f"last: {variant.name}"))
                    self._notice_failure(variant)
                    self._save()
        finally:
            # After an interrupt too: what was measured is kept.
            if show and any(variant.trials for variant in comparison.variants):
                self._show(comparison_table(comparison, show, against, main), progress)
            else:
                progress.clear()
            self._save()
        if all(variant.trials[0].outcome == "failed" for variant in comparison.variants):
            raise RuntimeError(f"every variant failed, the last with:\n{_bench.traceback}")
        return comparison

    def trials(self, title: str) -> Callable[[str, Pipeline], Trial]:
        """For a search, where each result decides what comes next: a function that measures one
        named pipeline once. Its trials are recorded as one comparison, and no table is shown.
        """
        comparison = Comparison(title=title, variants=[])
        _put(self.result.comparisons, comparison, "title")
        status = display.status()

        def measure(name: str, pipeline: Pipeline) -> Trial:
            if all(variant.name != name for variant in comparison.variants):
                comparison.variants.append(Variant(name=name, step=str(pipeline.step)))
            variant = comparison[name]
            display.markdown(text.inline(self.scrub(f"{title}: measuring {name}")), status)
            try:
                trial = _bench.measure(pipeline, len(variant.trials), variant.trials)
                self._notice_failure(variant)
            finally:
                comparison.variants = [one for one in comparison.variants if one.trials]
                self._save()
            count = sum(len(one.trials) for one in comparison.variants)
            display.markdown(text.inline(f"{title}: {count} measured."), status)
            return trial

        return measure

    def _notice_failure(self, variant: Variant) -> None:
        trial = variant.trials[-1]
        fault = trial.failure
        # A hang, a death or a limit is a result in any release.
        raised = fault and not (fault.kind == "hang" or fault.about or fault.signal)
        if trial.outcome == "failed" and raised and os.environ.get(WITH_VARIABLE):
            trial.outcome = "not run"
        if trial.outcome in ("failed", "killed", "not run"):
            details = _bench.traceback
            if trial.outcome == "not run":
                details = details.strip().rpartition("\n")[2]
            display.tell(f"{variant.name}: {outcome(trial)}\n{details}")

    def _show(self, table: Table, progress: display.Progress | None = None) -> None:
        _put(self.result.tables, table, "title")
        display.markdown(
            text.table(scrubbed(table, self.scrub)), progress.handle if progress else None
        )

    def show(self, table: Table) -> None:
        self._show(table)
        self._save()

    def figure(
        self, name: str, title: str, *panels: Panel, note: str = "", main: bool = False
    ) -> None:
        """`name` names the PNG. The title states the finding, and the note names any stand-in."""
        figure = Figure(name=name, title=title, panels=list(panels), note=note, main=main)
        figure = scrubbed(figure, self.scrub)
        _put(self.result.figures, figure, "name")
        display.picture(figures.draw(figure, figures.colours(self.result.figures)), public=True)
        self._save()

    def say(self, sentence: str) -> None:
        """Show a computed sentence under the cell. It is not added to the report."""
        display.markdown(text.inline(self.scrub(sentence)))

    def diagnose(self, variant: Variant, ignore: Sequence[str] = ()) -> list[Finding]:
        """Name the causes in the pipeline as reported, as `repro watch` would."""
        findings = with_notebooks(diagnose(typical(variant), self.result.environment))
        self.result.findings = findings = [one for one in findings if one.cause not in ignore]
        clean = [scrubbed(finding, self.scrub) for finding in findings]
        display.markdown(pages.part("findings", clean, False) or "The diagnosis has no finding.")
        self._save()
        return findings

    def claim(self, claim: str, verdict: Verdict, evidence: str) -> None:
        _put(self.result.claims, Claim(claim=claim, verdict=verdict, evidence=evidence), "claim")

    def stand_in(self, phrase: str) -> None:
        """Name, at the top of the report, something that stands in for the real thing."""
        self.result.stand_ins = list(dict.fromkeys([*self.result.stand_ins, phrase]))

    def limit(self, sentence: str) -> None:
        """Add to what this run can't show."""
        self.result.limits = list(dict.fromkeys([*self.result.limits, sentence]))

    def finish(self, *, symptom: str, cause: str, fix: str, code: str = "") -> None:
        """Give the verdict in three lines and the fix as code, and write the reports."""
        result = self.result
        result.summary, result.fix = {"Symptom": symptom, "Cause": cause, "Fix": fix}, code
        if self.size == "smoke":
            self.stand_in("smoke size, which only proves that the notebook runs")
        self._save()
        clean = scrubbed(result, self.scrub)
        claims = pages.part("claims", clean.claims) if clean.claims else ""
        display.markdown(f"{pages.part('verdict', clean)}\n{claims}")
        if not self._managed:
            clean.status = "complete"
            write_run(self._run_folder(), clean)
            print(what_to_post(self._run_folder(), clean))
            # Further cells make a new run, and leave this one as it is.
            self._folder, result.summary = None, {}
