from dataclasses import dataclass

from jitattn import Size, Variant
from jitattn.core.arch import ARCHITECTURES
from jitattn.runtime.configs import NamedConfig
from jitattn.runtime.operator import Operator


@dataclass(frozen=True)
class Config(NamedConfig):
    value: int


# `twin` differs from `plain` only on the host.
CONFIGS = [
    Config(name, "sm80", value) for name, value in {"plain": 1, "twin": 1, "wide": 2, "deep": 3}.items()
]
UNPROVEN = [Config("novel", "sm100", 5), Config("newer", "sm100", 6)]


def candidates(key):
    return UNPROVEN * ("sm100" in ARCHITECTURES[key.arch].families) + CONFIGS


RACE = Operator(
    "race",
    lambda key, config: [Variant("toys.fill:build", value=config.value + 10 * (key.splits > 1))],
    {"tokens": Size(edges=(100,)), "splits": Size(max=4, edges=(2,), default=1)},
    configs=candidates,
    shape_class=lambda key: "short" if key.tokens < 100 else "long",
    problem="toys.race.workloads:TUNE",
)
