"""Configs: the named settings that an operator's kernels can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitattn.core import arch
from jitattn.core.fields import Scalar
from jitattn.core.keys import Variant


@dataclass(frozen=True)
class NamedConfig:
    """The base of every config. Tuning records know a config by its `repr`."""

    name: str
    family: str  # such as arch.WGMMA; empty for a user's

    @property
    def proven(self) -> bool:
        """Whether it may serve with no trial on the card."""
        return self.family not in arch.UNPROVEN_FAMILIES

    def awaits_trial(self, target: str) -> bool:
        """Whether a record could admit it. An emulated one is only ever tested."""
        return not self.proven and arch.is_native(self.family, target)


@dataclass(frozen=True, init=False)
class Config(NamedConfig):
    """Settings of your own kernels, such as `Config("wide", threads=256)`, read as `config["threads"]`."""

    settings: tuple[tuple[str, Scalar], ...]

    def __init__(self, name: str, /, **settings: Scalar) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a config's name must be a string that is not empty, got {name!r}")
        Variant(name, **settings)  # which refuses what has no lasting text
        vars(self).update(name=name, family="", settings=tuple(sorted(settings.items())))

    def __getitem__(self, setting: str) -> Any:
        return dict(self.settings)[setting]


Options = Mapping[NamedConfig, Sequence[Variant]]
"""A key's candidates, the default first, and the variants that each needs."""
