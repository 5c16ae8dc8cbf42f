"""Notices a few operators whose shapes keep changing among many whose shapes do not.

A growing KV cache is the usual cause. Such a call is *fleeting*: it runs by itself, and the pieces
between are the same graphs at every step and in every layer. A *turn* stands for a step: the work
between two host reads or optimizer steps.
"""

import weakref

from torch_weft.graph.nodes import Call

_SHORTEST_TURN, _LONGEST_TURN = 64, 4096  # nodes
# Novelty rises by two in a turn that has a new call, and falls by one in any other.
_DRIFTING, _MOST_NOVELTY = 7, 12
# A cut must be earned by the nodes between cuts. The credit allows for a cluster of cuts.
_NODES_PER_CUT, _MOST_CREDIT = 8, 256
# A call is steady after all once it has come this often, each time within a few turns.
_STEADY_SIGHTINGS, _NEAR_TURNS = 4, 4
# Finding a turn hopeless uses up the credit, so each time in a row more turns go untried.
_MOST_UNTRIED = 8


class Drift:
    def __init__(self) -> None:
        self._turn = self._nodes = self._novelty = 0
        self._is_novel = self._is_hopeless = False
        self._failures = self._untried = 0
        self._credit = _MOST_CREDIT
        self._on_credit: list[Call] = []
        self._sightings = weakref.WeakKeyDictionary[Call, tuple[int, int]]()  # last turn, count

    def count(self, nodes: int) -> None:
        self._nodes += nodes

    def end_turn(self) -> None:
        if self._nodes >= _SHORTEST_TURN:
            self._novelty = min(
                max(self._novelty + (2 if self._is_novel else -1), 0), _MOST_NOVELTY
            )
            self._turn, self._nodes = self._turn + 1, 0
            self._failures *= self._is_hopeless
            self._is_novel, self._is_hopeless = False, self._untried > 0
            self._untried -= self._is_hopeless

    def runs_apart(self, call: Call | None, recorded: int) -> bool:
        """For a call that is fleeting, or new (None), after `recorded` nodes on the tape."""
        if self._nodes > _LONGEST_TURN:
            self.end_turn()
        if self._is_hopeless:
            return False
        if self._novelty < _DRIFTING if call is None else self._has_settled(call):
            return False
        self._credit += recorded
        if self._credit >= _MOST_CREDIT:
            self._credit = _MOST_CREDIT
            self._on_credit.clear()
        self._credit -= _NODES_PER_CUT
        if call is not None:
            self._on_credit.append(call)
        if self._credit >= 0:
            return True
        # Most shapes change, as in a new prompt or batch: there are no pieces worth having.
        for other in self._on_credit:
            other.is_fleeting = False
        self._on_credit.clear()
        self._credit, self._is_hopeless = _MOST_CREDIT, True
        self._untried, self._failures = min(2 * self._failures, _MOST_UNTRIED), self._failures + 1
        return False

    def note_new(self, call: Call, ran_apart: bool) -> None:
        self._is_novel = True
        if ran_apart:
            call.is_fleeting = True
            self._on_credit.append(call)

    def _has_settled(self, call: Call) -> bool:
        self._is_novel = True
        turn, count = self._sightings.get(call, (-_NEAR_TURNS - 1, 0))
        if turn != self._turn:
            count = count + 1 if self._turn - turn <= _NEAR_TURNS else 1
            self._sightings[call] = self._turn, count
        call.is_fleeting = count < _STEADY_SIGHTINGS
        return not call.is_fleeting
