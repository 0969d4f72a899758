"""Which variants get further rounds: those of a claim that is still inconclusive."""

from collections.abc import Callable, Iterator, Sequence

from repro.analysis.change import MIN_REPEATS
from repro.records import Comparison, Verdict

# A function that judges variants, and their names.
Question = tuple[Callable[..., Verdict], *tuple[str, ...]]
# Each further look at the data is a further chance of a false call.
_FURTHER_STAGES = 2


def stages(
    comparison: Comparison, names: list[str], repeats: int, questions: Sequence[Question]
) -> Iterator[tuple[list[str], int]]:
    """Yield variants, and the rounds to bring them up to. Measure them before asking for more."""
    yield names, repeats
    for _ in range(_FURTHER_STAGES if repeats >= MIN_REPEATS else 0):
        unsettled = {
            name
            for judge, *asked in questions
            if all(comparison[name].trials[-1].outcome == "finished" for name in asked)
            and judge(*(comparison[name] for name in asked)) == "inconclusive"
            for name in asked
        }
        if not unsettled:
            return
        repeats += MIN_REPEATS
        yield [name for name in names if name in unsettled], repeats
