"""What the generators of keys share: shuffled pages, and inputs that are hard on a kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

RAGGED = (300, 0, 17, 20_011, 1, 0, 129, 64)  # one very long request among short and empty ones


def ints(values: Sequence[int], device: str) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def rising(length: int, device: str) -> Tensor:
    """A factor for each key, by which a row's maximum goes on rising, by about 20, up to the last keys."""
    return 1 + 7 * torch.linspace(0, 1, length, device=device) ** 8


class Pages:
    """A table of shuffled pages, at least `width` tokens wide. Entries that no request uses name page 0.

    All requests have the same pages for their first `shared` tokens.
    """

    def __init__(
        self, lengths: Sequence[int], size: int, device: str, width: int = 1, shared: int = 0
    ) -> None:
        self.lengths, self.size, self.device = lengths, size, device
        counts, common = [-(-length // size) for length in lengths], shared // size
        own = torch.arange(max(counts), device=device) < ints(counts, device)[:, None]
        own[1:, :common] = False
        self.count = 1 + sum(counts) - common * (len(counts) - 1)
        self.table = torch.zeros(
            len(counts), max(*counts, -(-width // size)), dtype=torch.int32, device=device
        )
        self.table[:, : max(counts)][own] = 1 + torch.randperm(
            self.count - 1, dtype=torch.int32, device=device
        )
        self.table[1:, :common] = self.table[0, :common]

    def slots(self, request: int) -> Tensor:
        """Where a request's keys are among the cache's tokens."""
        position = torch.arange(self.lengths[request], device=self.device)
        return self.table[request, position // self.size].long() * self.size + position % self.size

    def cache(self, *shape: int, dtype: torch.dtype, std: float = 1, nan: bool, late: bool) -> Tensor:
        """[pages, page size, *shape], normal. With `nan` unused slots hold NaN; with `late` keys rise."""
        drawn = torch.bfloat16 if dtype.itemsize == 1 else dtype
        cache = torch.empty(self.count * self.size, *shape, dtype=drawn, device=self.device).normal_(std=std)
        if nan or late:
            factors = torch.full((len(cache),), torch.nan if nan else 1.0, device=self.device)
            for request, length in enumerate(self.lengths):
                factors[self.slots(request)] = rising(length, self.device) if late else 1
            cache *= factors[:, None, None]
        return cache.to(dtype).unflatten(0, (self.count, self.size))
