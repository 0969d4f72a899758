"""Keep a series or a table small however long the run."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Thinned(Generic[_T]):
    """At most `limit` items: the latest quarter whole, and the rest evenly spread over the past.

    With a `weight`, each stretch of the past is represented by its heaviest item, so peaks stay.
    """

    def __init__(self, limit: int, weight: Callable[[_T], float] = lambda item: 0) -> None:
        self._room, self._weight = limit - limit // 4, weight
        self._recent: deque[_T] = deque(maxlen=limit // 4)
        self._past: list[_T] = []
        self._stride, self._count = 1, 0

    def append(self, item: _T) -> None:
        if len(self._recent) == self._recent.maxlen:
            self._retire(self._recent[0])
        self._recent.append(item)

    def _retire(self, item: _T) -> None:
        past = self._past
        if len(past) == self._room and self._count % self._stride == 0:
            # The first item stays as it is: it is the baseline.
            past[1:] = [max(past[i : i + 2], key=self._weight) for i in range(1, len(past), 2)]
            self._stride, self._count = self._stride * 2, 0
        if self._count % self._stride == 0:
            past.append(item)
        else:
            past[-1] = max(past[-1], item, key=self._weight)
        self._count += 1

    @property
    def last(self) -> _T | None:
        return self._recent[-1] if self._recent else None

    def items(self) -> list[_T]:
        return [*self._past, *self._recent]


class Recent(OrderedDict[int, _T]):
    """A value for each of the `limit` processes that were set last."""

    def __init__(self, limit: int = 4096) -> None:
        super().__init__()
        self._limit = limit

    def __setitem__(self, pid: int, value: _T) -> None:
        super().__setitem__(pid, value)
        self.move_to_end(pid)
        if len(self) > self._limit:
            self.popitem(last=False)
