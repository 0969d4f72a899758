"""Run the benchmarks, each in its own process: `python -m benchmarks [--write] [NAME]...`.

A benchmark is a module `bench_NAME.py` with `run() -> Iterable[Row]`. Its docstring is its title
and method, and `--write` puts that, with the rows, in its section of `docs/performance.md`.
"""

import argparse
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Row
from repro.measure.environment import environment
from repro.report.pages import machine

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
NAMES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))


def line(row: Row) -> str:
    met = {True: "met", False: "**missed**", None: ""}[row.met]
    return f"| {row.work} | {row.ours} | {row.peer} | {row.result} | {row.target} | {met} |"


def run(name: str, write: bool) -> None:
    module = import_module(f"benchmarks.bench_{name}")
    title, _, method = module.__doc__.strip().partition("\n")
    lines = [
        f"## {title.rstrip('.')}\n{method}\n",
        f"`make bench ONLY={name}` on {machine(environment())}:\n",
        "| Work | Ours | Peer | Result | Target | |\n|---|---|---|---|---|---|",
    ]
    print(*lines, sep="\n", flush=True)
    for row in module.run():
        lines.append(line(row))
        print(lines[-1], flush=True)
    print()
    if write:
        section = f"<!-- {name} -->\n" + "\n".join(lines) + "\n\n"
        old = re.compile(rf"<!-- {name} -->\n.*?(?=<!-- |\Z)", re.DOTALL)
        page = PAGE.read_text()
        PAGE.write_text(old.sub(lambda _: section, page) if old.search(page) else page + section)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if len(options.names) == 1:
        run(options.names[0], options.write)
        return
    command = [sys.executable, "-m", "benchmarks", *["--write"] * options.write]
    codes = [subprocess.run([*command, name]).returncode for name in options.names or NAMES]
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
