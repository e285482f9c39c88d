"""Parsing in which nothing on a command line is dropped or stands for a default."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from jitattn.core.errors import brief


class StrictCommand(TyperCommand):
    """Refuses an empty value, as an unset shell variable leaves, and two values where one is taken."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser keeps only an option's last value, so a copy in which every option repeats reads first.
        options = [param for param in self.params if isinstance(param, TyperOption) and not param.is_flag]
        reader = copy.copy(self)
        reader.params = [_repeatable(param) if param in options else param for param in self.params]
        given = reader.make_parser(ctx).parse_args(list(args))[0]
        for option in options:
            values = given.get(option.name or "")
            if not isinstance(values, list):
                continue
            if not all(value.strip() for value in values):
                raise ValueError(f"{option.opts[0]} is empty: give it a value, or leave it out")
            if len(set(values)) > 1 and not option.multiple:
                both = " and ".join(map(brief, dict.fromkeys(values)))
                raise ValueError(f"{option.opts[0]} takes one value, and was given {both}")
        return super().parse_args(ctx, args)


def _repeatable(option: Any) -> Any:
    twin = copy.copy(option)
    twin.multiple = True
    return twin
