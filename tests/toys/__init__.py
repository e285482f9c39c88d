"""Small operators for testing everything around the kernels."""

from jitattn import ALL, Choice, Operator, Size, Variant


def _toy(key):
    """A companion that all calls share, and a kernel for each bucket. Each yields its `value`."""
    if key.dtype == "fp8" and key.arch == "sm80":
        raise ValueError("fp8 needs sm89 or later")
    value = 10 + (key.tokens >= 100) + (key.tokens >= 1000) + 10 * (key.dtype == "fp16") + 20 * key["causal"]
    return [Variant("toys.fill:build", value=1), Variant("toys.fill:build", value=value)]


TOY = Operator(
    "toy",
    _toy,
    {
        "batch": Size(),
        "tokens": Size(edges=(100, 1000)),
        "dtype": Choice("bf16", "fp16", "fp8"),
        "causal": Choice(False, True),
    },
)
FILL = Operator(
    "fill",
    lambda key: [Variant("toys.fill:build", value=key["value"])],
    {"value": Size(max=64, edges=tuple(range(65)), auto=True)},
)
ON_HOST = Operator(
    "on_host",
    lambda key: [Variant("toys.fill:build_for_host", value=key["value"])],
    {"value": Size(max=64, edges=tuple(range(65)))},
)
TROUBLE = Operator(
    "trouble",
    lambda key: [Variant("toys.trouble:build", how=key["how"])],
    {"how": Choice("none", "type_error", "oom_once", "abort", "hang", default=ALL)},
)
