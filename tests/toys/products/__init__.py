"""Two chained products on tcgen05, into which a call can plant a fault."""

from jitattn import Operator, Variant

# By fault: the mode that must catch it, and the emulator's words, or None for a wrong result.
FAULTS = {
    "no wait for TMA": ("0", None),
    "no wait for the MMA": ("2", "before the end of an MMA"),
    "wrong major": ("2", None),
    "wrong swizzle": ("2", None),
    "accumulates at first": ("2", None),
    "no wait::ld": ("0", "before the tcgen05.wait::ld"),
    "no wait::st": ("0", "before the tcgen05.wait::st"),
    "wait::st after the signal": ("2", "before the tcgen05.wait::st"),
    "past the allocation": ("2", "outside the allocation"),
    "another warp's lanes": ("2", "outside the warp's own lanes"),
    "no commit": ("2", "deadlock"),
    "no dealloc": ("2", "never freed"),
}

PRODUCTS = Operator("products", lambda key: [Variant("toys.products.sm100:build")], {})
