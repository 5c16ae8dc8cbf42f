"""The seconds that each cause of slowness has cost, by the user's line.

To add a cause, make a `Cause` where it shows, and `charge` it or put the slow work in `charging`.
`explain()` ranks whatever has been charged.
"""

import collections
import threading
from typing import NamedTuple

from torch_weft.diagnostics.events import user_site
from torch_weft.diagnostics.timing import uncounted_time

_MAX_ACCOUNTS = 1000


class Cause(NamedTuple):
    """Each is one or two whole sentences, for someone who knows nothing of weft's insides."""

    problem: str
    remedy: str


class _ThisThread(threading.local):
    depth = 0


_this_thread = _ThisThread()
accounts = collections.defaultdict[tuple[Cause, str], float](float)


def charge(cause: Cause, seconds: float, site: str | None = None) -> None:
    """`seconds` is what the remedy would have saved. The site is by default the present line."""
    if len(accounts) >= _MAX_ACCOUNTS:
        for key, _ in sorted(accounts.copy().items(), key=lambda a: a[1])[: _MAX_ACCOUNTS // 2]:
            accounts.pop(key, None)
    accounts[cause, site or user_site()] += seconds


def is_cause_known() -> bool:
    """Whether this thread is inside `charging`, so that no other cause need be looked for."""
    return _this_thread.depth > 0


class charging:
    """Charges a block's time, less any activity in it. The block may still change the cause."""

    def __init__(self, cause: Cause | None, site: str | None = None) -> None:
        self.cause, self.site = cause, site

    def _needed_seconds(self) -> float:
        """Of the block's, those that no remedy would save."""
        return 0.0

    def __enter__(self) -> "charging":
        self._start, self._depth = uncounted_time(), _this_thread.depth
        _this_thread.depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        _this_thread.depth = self._depth
        if self.cause is not None:
            lost = uncounted_time() - self._start - self._needed_seconds()
            charge(self.cause, max(lost, 0.0), self.site)
