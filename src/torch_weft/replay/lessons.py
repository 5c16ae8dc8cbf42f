"""What failed recordings of a function have taught, for the next ones to build on."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch_weft.replay import places
from torch_weft.replay.nests import objects_in, split
from torch_weft.replay.places import Seen

_MAX_PATTERNS = 4


@dataclass
class Lessons:
    variable_places: set[Hashable] = field(default_factory=set)  # they hold other tensors each time
    scheduled_keys: set[str] = field(default_factory=lambda: {"lr"})  # of parameter groups
    # Each says which of the results that need autograd got a gradient in one backward pass.
    gradient_patterns: list[tuple[bool, ...]] = field(default_factory=list)
    needs_autograd: str | None = None  # why no backward program will do
    version: int = 0  # recordings of two versions cannot be compared

    def learn_from(self, seen: Seen) -> bool:
        """A place has changed. True if the next recording can allow for that."""
        place = seen.place
        if _rebinds_tensors(seen):
            self.variable_places.add(place.identity)
        elif _is_hyperparameter(seen) and place.key not in self.scheduled_keys:
            self.scheduled_keys.add(str(place.key))
        else:
            return False
        self.version += 1
        return True

    def learn_pattern(self, pattern: tuple[bool, ...]) -> None:
        if len(self.gradient_patterns) >= _MAX_PATTERNS:
            self.needs_autograd = "its backward passes keep starting from other results"
        elif pattern not in self.gradient_patterns:
            self.gradient_patterns.append(pattern)
        self.version += 1


def _rebinds_tensors(seen: Seen) -> bool:
    """Whether the place holds weft tensors, or did, and else only plain values."""
    form = split((seen.value, seen.place.value()), tensors := [])  # type: ignore[var-annotated]
    return seen.place.is_writable and bool(tensors) and not any(True for _ in objects_in(form))


def _is_hyperparameter(seen: Seen) -> bool:
    read, owner, _ = seen.place
    now = seen.place.value()
    numbers = now if isinstance(now, tuple) else (now,)
    is_group = read is places.entry and "params" in owner and "lr" in owner
    return is_group and all(isinstance(number, float) for number in numbers)
