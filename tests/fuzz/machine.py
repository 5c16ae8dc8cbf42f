"""A Hypothesis state machine that grows a program, and shrinks it if it fails."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from tests.fuzz.programs import (
    ARGUMENTS,
    INSTRUCTIONS,
    Pool,
    assert_agrees,
    check_repeats,
    check_through_compile,
)

INSTRUCTION = st.tuples(st.sampled_from(sorted(INSTRUCTIONS)), *[st.integers(0, 59)] * ARGUMENTS)


class TwoDevices(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pools = Pool("weft"), Pool("cpu")
        self.program = []
        self.checked_length = 0

    @rule(instructions=st.lists(INSTRUCTION, min_size=1, max_size=6))
    def extend(self, instructions):
        self.program += instructions
        for pool in self.pools:
            pool.run(instructions)

    @precondition(lambda self: len(self.program) >= self.checked_length + 10)
    @rule(through_compile=st.booleans())
    def repeat(self, through_compile):
        self.checked_length = len(self.program)
        if through_compile:
            check_through_compile(self.program)
        else:
            check_repeats(self.program, variations=(0, 1, 2))

    def teardown(self):
        assert_agrees(*self.pools)
