"""Into how many pieces an entry's keys are cut. Times are counted in steps of one block's main loop.

Where a few full waves of items end about as soon as any finer cut would, the entries share out the spare
places of those waves. Otherwise, since blocks take items in order, a piece lasts no longer than the work that
starts after it would keep every block busy. Early entries thus stay whole, and late or long ones are cut up.

The constants were fitted to drawn server steps on an H100 and an H200. Halving or doubling one of the costs
moves their geometric mean by under 1%.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common import ptx
from .schedule import Entry

MOST_SPLITS = 256
_MOST = 2**21  # that one thread adds to a sum, which then fits a word. So much work needs no cutting.

# Costs, in elements of the keys that a block would get through meanwhile.
_ITEM = 2**14  # starting and ending an item
_WIDENED_ITEM = 3 * _ITEM  # where Q and the first FP8 tile are converted in shared memory before any product
_MERGE = 2**13  # the call's delay, if anything is merged
_ANOTHER_WAVE = 2**16  # what finer pieces would have to save
# And in keys, for one row.
_PARTIAL_ROW = 1  # writing a partial result, as its own block sees it
_PARTIAL_TRAFFIC = 3  # and as memory does
_MERGED_ROW = 8  # the combine's time, as if one block took it

_EVICTING_BYTES = 350e6  # of a call; memory is 5% slower for lines that are evicted first
_SLACK = 1.3  # of a wave: while some blocks idle, memory and the power limit let the others run faster
_TAIL = 2  # a shortest piece is the geometric mean of a block's work and this many times an item's cost


def _ratio(a: Float32, b: Float32) -> Float32:
    return a * cute.arch.rcp_approx(b)


def _round_up(x: Float32) -> Float32:
    """The margin keeps an approximate quotient of whole numbers from passing the exact one."""
    return ptx.pure("cvt.rpi.f32.f32 $0, $1;", Float32, x - 2.0**-10)


def _least(a: Float32, b: Float32) -> Float32:
    return -ptx.fmax(-a, -b)


@dataclass(frozen=True)
class Load:
    """What an entry asks of the blocks, before it is cut."""

    items: Int32
    rows: Float32  # of an item
    longest: Int32  # steps of an item
    mean: Float32


@dataclass(frozen=True)
class Totals:
    """Over a call's entries, before they are cut."""

    work: Float32  # the items' mean steps and their cost
    items: Float32
    steps: Float32  # as if each item were its entry's longest
    longest: Float32


@dataclass(frozen=True)
class Cutter:
    tile_rows: cutlass.Constexpr
    tile_keys: cutlass.Constexpr
    width: cutlass.Constexpr  # of a key
    group: Int32  # query heads for each KV head
    streams: Int32  # items for each tile of rows
    tile_tokens: Int32
    causal: Int32
    left: Int32  # of the window
    blocks: Float32
    key_bytes: cutlass.Constexpr  # with its value
    widens_tiles: cutlass.Constexpr

    def _steps(self, elements: int) -> float:
        return float(elements / (self.width * self.tile_keys))

    def _item(self) -> float:
        return self._steps(_WIDENED_ITEM if self.widens_tiles else _ITEM)

    def load(self, entry: Entry) -> Load:
        rows, keys = entry.tokens * self.group, entry.high - entry.low
        span = ptx.select(self.causal != 0, cutlass.min(entry.live, self.tile_tokens), entry.live)
        longest = ptx.select(entry.live > 0, cutlass.min(keys - span, self.left) + span, 0)
        # Under a causal mask, the middle tile of a prompt sees half of it.
        mean = cutlass.min(longest, entry.keys - entry.low - (entry.live - span >> 1))
        return Load(
            items=cute.ceil_div(rows, self.tile_rows) * self.streams,
            rows=Float32(cutlass.min(rows, self.tile_rows)),
            longest=cute.ceil_div(longest, self.tile_keys),
            mean=Float32(cutlass.max(mean, 0)) * (1 / self.tile_keys),
        )

    def terms(self, load: Load) -> list[Int32]:
        """What an entry adds to the fields of `Totals`."""
        items = Float32(load.items)
        sums = (items * (load.mean + self._item()) + 0.5, items, items * Float32(load.longest))
        return [
            *(Int32(_least(x, Float32(_MOST))) for x in sums),
            ptx.select(load.items > 0, load.longest, 0),
        ]

    def evicts_first(self, load: Load, call: Totals) -> Boolean:
        """Keys that one item reads can leave the rest of L2 alone, and spare the call its write-backs."""
        is_short = call.steps < _EVICTING_BYTES / (self.key_bytes * self.tile_keys)
        return (load.items == self.streams) & is_short

    def waves(self, call: Totals) -> tuple[Boolean, Float32]:
        """Whether `even_splits` will do, and the spare places of its waves for each step."""
        waves = _round_up(_ratio(call.items, self.blocks))
        spare = _ratio(waves * self.blocks - call.items, ptx.fmax(call.steps, Float32(1)))
        longest = _least(call.longest, cute.arch.rcp_approx(spare))
        return waves * longest <= _ratio(call.steps, self.blocks) * _SLACK + self._steps(_ANOTHER_WAVE), spare

    def even_splits(self, load: Load, spare: Float32) -> Int32:
        longest, most = Float32(load.longest), cutlass.min(load.longest, MOST_SPLITS)
        splits = cutlass.min(Int32(longest * spare * (1 + 2.0**-16)) + 1, most)
        cost = self._steps(_MERGE) + load.rows * (_PARTIAL_ROW / self.tile_keys) + self._merging(load)
        return ptx.select(longest - _ratio(longest, Float32(splits)) > cost, splits, 1)

    def _merging(self, load: Load) -> Float32:
        return _ratio(Float32(load.items) * load.rows * (_MERGED_ROW / self.tile_keys), self.blocks)

    def guided_splits(self, load: Load, remaining: Float32, total: Float32, coarseness: Float32) -> Int32:
        """`remaining` is the work of this entry and of all that start later; `total` is the call's."""
        share, item = cute.arch.rcp_approx(self.blocks), self._item()
        items, longest = Float32(cutlass.max(load.items, 1)), Float32(cutlass.max(load.longest, 1))
        shortest = ptx.sqrt(total * share * _TAIL * (item + load.rows * (_PARTIAL_ROW / self.tile_keys)))
        horizon = ptx.fmax(remaining * share, shortest) * coarseness

        def time(splits: Float32, traffic: Float32) -> Float32:
            """From the entry's start to the call's end."""
            part, waves = cute.arch.rcp_approx(splits), items * splits * share
            own = ptx.fmax(_round_up(longest * part) + item, _round_up(waves) * (load.mean * part + item))
            # Most of an item's cost passes while other blocks use the memory.
            return ptx.fmax(own, horizon) + waves * (traffic + item / 8)

        # Merging delays the call once, so a small entry bears only a part of that.
        delay = self._steps(_MERGE) * _least(_ratio(items * (longest + item), total) * 4.0, Float32(1))
        best, best_time = Float32(1), time(Float32(1), Float32(0)) - delay - self._merging(load)
        enough = _round_up(_ratio(longest, ptx.fmax(horizon - item, Float32(1))))
        one_wave = _round_up(_ratio(self.blocks + 1.0, items)) - 1.0
        for count in (_least(enough - 1.0, one_wave), enough, enough + 1.0, enough + 2.0):
            splits = ptx.fmax(_least(count, _least(longest, Float32(MOST_SPLITS))), Float32(1))
            estimate = time(splits, load.rows * (_PARTIAL_TRAFFIC / self.tile_keys))
            best, best_time = ptx.select(estimate < best_time, splits, best), _least(estimate, best_time)
        return Int32(best)


def add_terms(first: list[Int32], second: list[Int32]) -> list[Int32]:
    sums = [cutlass.min(x + y, _MOST) for x, y in zip(first[:-1], second[:-1], strict=True)]
    return [*sums, cutlass.max(first[-1], second[-1])]


def piece(steps: Int32, splits: Int32, split: Int32) -> tuple[Int32, Int32]:
    """The first step of a split, and the step after its last."""
    share, longer = ptx.divide(steps, splits)
    first = split * share + cutlass.min(split, longer)
    return first, first + share + Int32(split < longer)
