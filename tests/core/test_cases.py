import pytest

from tests.core import cases
from tests.helpers import assert_matches_cpu

CASES = [name for name in vars(cases) if name.startswith("case_")]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", ["compiled", "auto", "eager"], indirect=True)
def test_case(name, mode):
    # In auto mode the first run is direct, and the second is recorded and interpreted.
    for _ in range(2 if mode == "auto" else 1):
        assert_matches_cpu(getattr(cases, name))
