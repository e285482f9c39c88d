"""How many pieces paged attention cuts each request's keys into.

The host never knows the lengths, only their bounds. It takes the count whose estimated times have the least
product over a short, a medium and a long context. It also tells the kernels, which do see the lengths, up to
how many keys they do better not to split. Times are counted in keys of one thread block's loop, about 10 ns
each; the constants were fitted on an H100.
"""

import math
from functools import lru_cache
from itertools import takewhile

from jitattn.ops._families import LARGE_SHARED_MEMORY

_CONTEXTS = (256, 2048, 16384)
_STEP = 128  # keys; starting an item costs about one more
_LAUNCH, _COMBINE_LAUNCH = 1000, 128
_MERGED_ROW, _PARTIAL_ROW = 1 / 32, 1 / 64
_SATURATING = 0.4  # the share of the thread blocks from which on memory binds
_BREAK_EVEN = 4 / 3  # splits begin to pay at 1.2 to 2 times the estimated length
_MOST_WAVES, _MOST_SPLITS = 4, 128


@lru_cache(maxsize=4096)
def choose(
    family: str, sm_count: int, requests: int, tokens: int, heads: int, kv_heads: int, fewest: int, most: int
) -> tuple[int, int]:
    """The count, and the most keys to leave whole, or -1. `fewest` and `most` bound the longest request."""
    tile_rows = 128 if family == "sm90" else 64
    resident = sm_count * (2 if family in LARGE_SHARED_MEMORY else 1)
    streams = kv_heads * min(requests, tokens)
    items = max(streams, kv_heads * -(-tokens * (heads // kv_heads) // tile_rows))

    def pace(busy: int) -> float:
        """How much memory slows a wave of this many items."""
        return math.hypot(1, busy * streams / items / (_SATURATING * resident)) if busy else 0

    def time(splits: int, keys: int) -> float:
        full, rest = divmod(items * splits, resident)
        loop = (full * pace(resident) + pace(rest)) * _STEP * -(-keys // (_STEP * splits))
        combine = _COMBINE_LAUNCH + (_MERGED_ROW + splits * _PARTIAL_ROW) * tokens * heads
        return _LAUNCH + loop + (full + bool(rest)) * _STEP + (combine if splits > 1 else 0)

    contexts = [min(max(keys, fewest), most) for keys in _CONTEXTS]
    counts = range(1, max(1, min(_MOST_SPLITS, _MOST_WAVES * resident // items)) + 1)
    best = min(counts, key=lambda splits: math.prod(time(splits, keys) for keys in contexts))
    if best == 1:
        return 1, -1
    whole = takewhile(lambda keys: time(1, keys) <= time(best, keys), range(0, _CONTEXTS[-1], _STEP))
    return best, round(_BREAK_EVEN * max(whole))
