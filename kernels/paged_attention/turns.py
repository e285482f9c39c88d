"""How the warpgroups of paged attention on SM90 take turns at the tensor cores.

Where several have rows of an item, each issues its products only in its turn, and then passes the turn on.
One's softmax thus runs while the tensor cores work for another.
"""

from dataclasses import dataclass

from cutlass import Boolean, Int32

from ..common import barriers, ptx
from ..common.hardware import MMA_ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS
from .producer import Barrier

GROUP_ROWS = WARPGROUP_WARPS * MMA_ROWS
_TWO_GROUPS = 2 * WARPGROUP_THREADS  # one that passes the turn, and one that takes it


@dataclass(frozen=True)
class Turns:
    """Of one warpgroup in one item. `more` says whether the item has a further round of turns."""

    mine: Int32
    following: Int32
    several: Boolean
    is_last: Boolean

    @staticmethod
    def of(group: Int32, rows: Int32) -> "Turns":
        """Items of two warpgroups and of three have separate barriers.

        A third that idled can open the next item at once, and the first can then pass a turn in it before the
        second has taken its last. Two such arrivals would complete a shared barrier, and hang the block.
        """
        several, is_last = rows > GROUP_ROWS, (group + 1) * GROUP_ROWS >= rows
        first = ptx.select(rows > 2 * GROUP_ROWS, Barrier.TURN_OF_THREE_0, Barrier.TURN_OF_TWO_0)
        return Turns(first + group, ptx.select(is_last, first, first + group + 1), several, is_last)

    def open(self, more: Boolean) -> None:
        """The last warpgroup gives the first its first turn."""
        barriers.arrive_named(self.following, _TWO_GROUPS, self.several & self.is_last & more)

    def take(self) -> None:
        barriers.sync_named(self.mine, _TWO_GROUPS, self.several)

    def pass_on(self, more: Boolean) -> None:
        barriers.arrive_named(self.following, _TWO_GROUPS, self.several & (~self.is_last | more))
