"""The operator. It imports no DSL, so it also runs on a host that has none."""

from jitattn import Choice, Config, Operator, Size, Variant

NARROW, WIDE = Config("narrow", threads=64), Config("wide", threads=256)


def configs(key):
    return [WIDE, NARROW] if key.tokens >= 4096 else [NARROW, WIDE]


def variants(key, config):
    return [Variant("scale_kernel:build", dtype=key.dtype, threads=config["threads"])]


FIELDS = {"tokens": Size(edges=(4096,)), "dtype": Choice("fp32", "bf16")}
SCALE = Operator("scale", variants, FIELDS, configs=configs, problem="scale_problem:make")


def scale_(x, factor):
    """Multiply a contiguous vector in place."""
    kernels = SCALE.load(x.device.index, len(x), x.dtype) if x.is_cuda and len(x) else None
    if kernels is None:  # on the CPU, or still compiling under JITATTN_ON_MISS=fallback
        return x.mul_(factor)
    kernels[0](x, factor)
    return x
