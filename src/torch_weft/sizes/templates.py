"""What some graphs with one skeleton have in common: each number, as an expression of symbols.

The expressions are guessed from examples. A wrong guess costs a compile and never an answer, since
a graph is only taken for an instance of a template if every one of its numbers agrees.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_weft.graph.nodes import Graph
from torch_weft.graph.subgraph import Scalars
from torch_weft.sizes import outlines
from torch_weft.sizes.symbols import Dim, Size, evaluate


class Example(NamedTuple):
    graph: Graph
    scalars: Scalars


def _numbers(example: Example, views: Sequence[int] = ()) -> np.ndarray:
    starts = np.fromiter(itertools.chain(*outlines.starts_of(*example, views)), np.int64)
    return np.concatenate([*map(outlines.numbers_of, example.graph.calls), starts])


class Template:
    def __init__(self, examples: Sequence[Example]) -> None:
        self.example = examples[-1]
        graph = self.example.graph
        self._ends = np.cumsum([len(outlines.numbers_of(call)) for call in graph.calls])
        self.views = self._views_that_vary(np.ptp([_numbers(e) for e in examples], 0) > 0)
        table = np.stack([_numbers(example, self.views) for example in examples], 1)
        rows, firsts, places = np.unique(table, axis=0, return_index=True, return_inverse=True)
        self._places = places.ravel()
        are_dimensions = np.concatenate([outlines.are_dimensions(call) for call in graph.calls])
        dimensions = set(self._places[np.flatnonzero(are_dimensions)].tolist())
        self._expressions, symbols = _fitted(rows, dimensions)
        self._witnesses = firsts[symbols]  # a place at which each symbol stands alone

    def _views_that_vary(self, varies: np.ndarray) -> list[int]:
        """Any other view keeps its offset as a scalar."""
        graph, counts = self.example.graph, np.cumsum([0, *varies])[[0, *self._ends]]
        has_varying = np.diff(counts) > 0
        views = [slot for slot, call in enumerate(graph.calls) if call.op in outlines.VIEWS]
        return [s for s in views if has_varying[[s, *map(graph.producer, graph.operands[s])]].any()]

    def match(self, example: Example) -> tuple[int, ...] | None:
        """The symbols' values, if it is an instance. It must have the same skeleton."""
        numbers = _numbers(example, self.views)
        values = tuple(numbers[self._witnesses].tolist())
        expected = np.array([evaluate(dim, values) for dim in self._expressions])
        return values if np.array_equal(expected[self._places], numbers) else None

    def outlines(self) -> list[outlines.Outline]:
        """For each slot. A view that varies has its starts as a last argument."""
        dims = [self._expressions[place] for place in self._places.tolist()]
        spans = itertools.pairwise([0, *self._ends])
        pairs = zip(self.example.graph.calls, spans, strict=True)
        found = [outlines.with_sizes(call, dims[start:stop]) for call, (start, stop) in pairs]
        rest = iter(dims[self._ends[-1] :])
        for slot, starts in zip(
            self.views, outlines.starts_of(*self.example, self.views), strict=True
        ):
            found[slot].args.append([next(rest) for _ in starts])
        return found


def _fitted(rows: np.ndarray, dimensions: set[int]) -> tuple[list[Dim], list[int]]:
    """An expression for each row of values, and the row of each symbol.

    The smallest dimensions come first. What is no product of those before is a new symbol.
    """
    expressions: dict[int, Dim] = {}
    symbols: list[int] = []
    factors: list[np.ndarray] = []
    for index in sorted(range(len(rows)), key=lambda i: (i not in dimensions, rows[i].sum())):
        if (found := _as_product(rows[index], factors)) is None:
            found = Size(1, (len(symbols),))
            symbols.append(index)
            factors += [rows[index]] * (index in dimensions)
        expressions[index] = found
    return [expressions[index] for index in range(len(rows))], symbols


def _as_product(row: np.ndarray, factors: Sequence[np.ndarray], first: int = 0) -> Dim | None:
    if not np.ptp(row):
        return int(row[0])
    for symbol, factor in enumerate(factors[first:], first):
        is_factor = not (row % factor).any()
        if is_factor and (rest := _as_product(row // factor, factors, symbol)) is not None:
            return Size(1, (symbol,)) * rest
    return None
