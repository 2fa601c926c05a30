"""The hard limit on what a black box is asked, over all attempts at a run together."""

import math

from robust_cusp.errors import InputError
from robust_cusp.models.queries.canaries import ROUTINE
from robust_cusp.runtime.context import Journal

_CALLS_IN_A_WINDOW = 4
_MOST_WINDOWS = 200
"""More would lose less to an outage, but make the calls of a large run too small to be fast."""
_SPARE_WINDOWS, _SPARE_QUERIES = 2.5, 60
"""What two interruptions cost: the answers that are lost with them, and setting up again."""


class LimitReached(InputError):
    """The queries are spent."""


class QueryBudget:
    """Every image that is sent counts, whatever it is sent for and whether or not an answer comes.

    The run plans with `left`. Whatever is sent but not used, as for a check or in a failed call, comes from a reserve.
    So the run takes the same course whether or not it is interrupted, until that reserve is spent.
    """

    def __init__(self, limit: int, journal: Journal, key: str) -> None:
        self.limit, self.journal, self.key = limit, journal, key
        self.sent = sum(map(int, journal.entries(f"{key}_sent")))
        self.is_resumed = self.sent > 0
        self.used = 0
        """The answers that the run has taken, fresh or stored."""
        self.used_to_set_up = 0
        self.forfeit = 0
        """What was sent but not used beyond the reserve, and so is lost to the search."""

    @property
    def window(self) -> int:
        """The queries between two checks. At the square root, the checks cost as much as one outage does."""
        return max(math.isqrt(ROUTINE * self.limit), self.limit // _MOST_WINDOWS)

    @property
    def in_a_call(self) -> int:
        return max(1, self.window // _CALLS_IN_A_WINDOW)

    @property
    def reserve(self) -> int:
        """For the checks; and for interruptions, or for recognising the model when the finished run is asked for."""
        spare = max(_SPARE_WINDOWS * self.window, self.used_to_set_up + self.window) + _SPARE_QUERIES
        return min(self.limit // 4, self.window + int(spare))

    @property
    def left(self) -> int:
        return max(0, self.limit - self.reserve - self.forfeit - self.used)

    @property
    def unsent(self) -> int:
        return self.limit - self.sent

    def use(self, fresh_answers: int) -> None:
        self.used += fresh_answers
        # The end of the reserve is never spent: one more call may fail, and the last check is still to come.
        spendable = max(self.reserve // 2, self.reserve - 2 * self.in_a_call - ROUTINE)
        self.forfeit = max(self.forfeit, self.sent - self.used - spendable)

    def charge(self, queries: int) -> None:
        self.require_room(queries)
        self.sent += queries
        self.journal.append(f"{self.key}_sent", str(queries).encode())

    def require_room(self, queries: int) -> None:
        if queries > self.unsent:
            raise LimitReached(
                f"The run needs more than its limit of {self.limit:,} queries in all, and has stopped. Give more "
                f"--queries, or fewer epsilons or attacks{', with a new --out' if self.is_resumed else ''}."
            )
