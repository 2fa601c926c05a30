"""The hard limit on what a black box is asked."""

from dataclasses import dataclass

from robust_cusp.errors import InputError


@dataclass
class QueryMeter:
    """Every image that is sent counts, whatever it is sent for and whether or not an answer comes."""

    limit: int
    spent: int = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def charge(self, images: int) -> None:
        if images > self.left:
            raise InputError(
                f"The run needs more than its limit of {self.limit:,} queries in all, and has stopped. Give more "
                "--queries, or fewer epsilons or attacks."
            )
        self.spent += images
