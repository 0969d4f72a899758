"""Keep runs or sweeps as reference reports: `python -m repro.report.reference RUN...`.

Each goes to `results/reference/`, with a README that GitHub shows with its figures. The front page
of the findings, `results/README.md`, is then written again from all of them.
"""

import argparse
import shutil
from pathlib import Path

from repro.errors import InputError
from repro.records import Result, load_result
from repro.report import pages, text
from repro.report.folder import figure_file, write_run

RESULTS = Path("results")
_KEPT = ("notebook.ipynb", "measurements.csv", "points/*/report.md")
_INTRODUCTION = """# Findings

Each section is generated from a reference run, and links to its full report with figures, the
rerun command and the machine. `make reference` reruns the notebooks and writes this page again.
"""


def _lighten(result: Result) -> None:
    """Leave out the megabytes of detail that no table, figure or comparison of runs reads."""
    for trial in result.trials:
        for sample in trial.samples:
            sample.each = {}
        for loader in trial.loaders:
            loader.fetches, loader.slowest = [], []


def keep(run: Path, name: str | None = None) -> None:
    result = load_result(run)
    if result.status != "complete" or not result.synthetic:
        raise InputError(f"{run}: a reference is a complete run on synthetic data")
    size = result.parameters.get("size", "quick")
    default = result.case.name if size == "quick" else f"{result.case.name}-{size}"
    folder = RESULTS / "reference" / (name or default)
    # What can't be drawn again from the record. It is read first, since `run` may be `folder`.
    extras = {f.relative_to(run): f.read_bytes() for pattern in _KEPT for f in run.glob(pattern)}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    _lighten(result)
    write_run(folder, result)
    # GitHub shows no HTML, and `repro report` draws it again.
    (folder / "report.html").unlink()
    for file, content in extras.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    page = pages.markdown(result, lambda figure: figure_file(figure.name))
    (folder / "README.md").write_text(page, "utf-8")


def front_page() -> str:
    sections = [_INTRODUCTION]
    for folder in sorted((RESULTS / "reference").iterdir()):
        result = load_result(folder)
        stand_ins = "; ".join(filter(None, [result.data, *result.stand_ins]))
        sections += [
            f"## [{text.inline(result.case.title)}](reference/{folder.name}/README.md)\n",
            f"`{folder.name}`. {text.inline(result.case.thread)}\n",
            pages.part("verdict", result),
        ]
        if result.claims:
            rows = [[claim.claim, claim.verdict] for claim in result.claims]
            sections.append(text.grid(["Claim", "Verdict"], rows) + "\n")
        else:
            # A sweep's claims are its points'. Its finding is its first table.
            leading = [table for table in result.tables if table.main][:1]
            sections += [text.table(table) + "\n" for table in leading]
        sections.append(f"<sub>Measured on: {text.inline(stand_ins)}.</sub>\n")
    return "\n".join(sections)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--name", help="the folder's name, if not the case's")
    options = parser.parse_args()
    for run in options.runs:
        keep(run, options.name)
    (RESULTS / "README.md").write_text(front_page(), "utf-8")
