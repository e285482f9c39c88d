"""One product on a pair of blocks, into which a call can plant a fault."""

from jitattn import Operator, Variant

# As in `toys.products`.
FAULTS = {
    "only its own bytes expected": ("0", None),
    "a commit that misses the peer": ("2", "deadlock"),
    "dealloc while the peer reads": ("2", "outside the allocation"),
}

PAIRED = Operator("paired", lambda key: [Variant("toys.paired.sm100:build")], {})
