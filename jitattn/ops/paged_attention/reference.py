"""Attention over a paged cache in plain PyTorch. It never waits for a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jitattn.ops.paged_attention.call import UNBOUNDED, Call
from jitattn.ops.paged_attention.checks import value_dim

_BUDGET = 2**26  # elements of gathered keys, and of scores, alive at once


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The fp32 output [T, Hq, Dv] and LSE [Hq, T]."""
    q, (tokens, heads, head_dim) = call.q, call.q.shape
    scale = head_dim**-0.5 if call.softmax_scale is None else call.softmax_scale
    # The row after the last takes what is computed for padding.
    out = q.new_zeros((tokens + 1, heads, value_dim(call)), dtype=torch.float32)
    lse = q.new_full((tokens + 1, heads), -torch.inf, dtype=torch.float32)

    if not q.numel() or len(call.cu_seqlens_q) < 2:
        return out[:tokens], lse[:tokens].T.contiguous()

    # `max_seqlen_q` only sets the height of a tile: a longer request takes several.
    height = tokens if q.is_cpu else max(1, min(tokens, call.max_seqlen_q))
    alone = call.batch_invariant and q.is_cpu  # each row with just its own keys, since sizes decide the bits
    owners, firsts = _tiles(call, height)
    most_keys = _capacity(call) + (0 if call.k_new is None else len(call.k_new))
    together = 1 if q.is_cpu else max(1, _BUDGET // max(1, most_keys * heads * head_dim))
    for tile in range(0, len(owners), together):
        some = _Requests(call, owners[tile : tile + together])
        keys, values, positions = some.gather()
        i = firsts[tile : tile + together, None] + _indices(some.live, height)
        rows = (some.start + i).clamp(0, tokens - 1)
        lows, highs = some.bounds(i)
        targets = rows.masked_fill(i >= some.live, tokens)
        step = 1 if alone else max(1, _BUDGET // max(1, heads * positions.numel()))
        for row in range(0, i.shape[1], step):
            part = slice(row, row + step)
            visible = (positions[:, None] >= lows[:, part, None]) & (
                positions[:, None] < highs[:, part, None]
            )
            if call.tree_mask is not None:
                draft = (positions - some.total + some.live)[:, None]
                bits = call.tree_mask[rows[:, part], None] >> draft.clamp(0, 63)
                visible &= (bits & 1 != 0) | (draft < 0) | (draft > 63)
            seen = visible[0, 0] if alone else slice(None)
            operands = (q[rows[:, part]].float(), keys[:, seen], values[:, seen], visible[..., seen])
            result, total = _attend(*operands, scale, call.softcap, call.sinks)
            out[targets[:, part]] = result.masked_fill(some.overruns[..., None, None], torch.nan)
            lse[targets[:, part]] = total.masked_fill(some.overruns[..., None], torch.nan)
    return out[:tokens], lse[:tokens].T.contiguous()


def _tiles(call: Call, height: int) -> tuple[Tensor, Tensor]:
    """Each tile's request, and its first row there. Spare tiles lie past the last request's rows."""
    requests, tokens = len(call.cu_seqlens_q) - 1, len(call.q)
    counts = (_Requests(call, slice(None)).live[:, 0] + height - 1) // height
    ends = counts.cumsum(0)
    tiles = _indices(ends, min(tokens, requests + tokens // height))
    owners = torch.searchsorted(ends, tiles, right=True).clamp(max=requests - 1)
    return owners, (tiles - (ends - counts)[owners]) * height


def _capacity(call: Call) -> int:
    if call.k_cache is None or not call.k_cache.numel():
        return 0
    return call.k_cache.shape[1] * (1 if call.page_table is None else call.page_table.shape[1])


class _Requests:
    """A few of a call's requests. Each of their lengths is a column, int64 [requests, 1]."""

    def __init__(self, call: Call, some: Tensor | slice) -> None:
        self.call, self.some = call, some
        self.start, self.live = self._rows(call.cu_seqlens_q, len(call.q))
        self.live = self.live.minimum(self._column(call.seqused_q, UNBOUNDED)).clamp(min=0)
        has_cache = call.k_cache is not None and call.k_cache.numel()
        stated = self._column(call.cache_seqlens if has_cache else None, 0)
        self.cached, self.overruns = stated.clamp(0, _capacity(call)), stated > _capacity(call)
        self.new_start, self.new = self.start, self.live * (call.k_new is not None)
        if call.cu_seqlens_k is not None and call.k_new is not None:
            self.new_start, self.new = self._rows(call.cu_seqlens_k, len(call.k_new))
        self.total = self.cached + self.new

    def _rows(self, bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        start, stop = (x[self.some][:, None].long().clamp(0, tokens) for x in (bounds[:-1], bounds[1:]))
        return start, (stop - start).clamp(min=0)

    def _column(self, vector: Tensor | None, default: int) -> Tensor:
        return torch.full_like(self.start, default) if vector is None else vector[self.some][:, None].long()

    def bounds(self, i: Tensor) -> tuple[Tensor, Tensor]:
        """For each of the rows `i`, the first position that it sees and the one after the last."""
        call, p = self.call, self.total - self.live + i
        left, right = (UNBOUNDED if bound < 0 else bound for bound in call.window_size)
        highs = self.total.minimum(p + right + 1) if call.window_size[1] >= 0 else self.total.expand_as(p)
        if call.causal:
            block = torch.where(self._column(call.token_causal, 0) != 0, 1, call.causal_block_size)
            prefix, padded = (self._column(x, 0) for x in (call.prefix_lens, call.padded_prefix_lens))
            limits = torch.where(p < padded, padded, block * (p // block + 1))
            highs = highs.minimum(torch.where(p < prefix, prefix, limits))
        lows = (p - left).clamp(min=0)
        if call.spans is None:
            return lows, highs
        first, last = call.spans[(self.start + i).clamp(max=len(call.q) - 1)].long().unbind(-1)
        return lows.where(first < 0, lows.minimum(first)), highs.maximum(last + 1)

    def gather(self) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values in fp32, and their positions. One that no query sees is 0, at position -1."""
        q = self.call.q
        lowest = self.bounds(self.start.new_zeros(1))[0]
        sources = [*self._cached(lowest), *self._new(lowest)]
        if not sources:
            keys, values = (
                q.new_zeros((len(lowest), 0, 1, n)).float() for n in (q.shape[2], value_dim(self.call))
            )
            return keys, values, lowest[:, :0]
        keys, values, positions = (torch.cat(parts, 1) for parts in zip(*sources, strict=True))
        return keys, values.masked_fill((positions < 0)[..., None, None], 0), positions

    def _cached(self, lowest: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        call = self.call
        if call.k_cache is None or call.v_cache is None or not _capacity(call):
            return
        (pages, page_size, kv_heads, _), requests = call.k_cache.shape, len(call.cu_seqlens_q) - 1
        table = call.page_table
        if table is None:
            table = torch.arange(requests, device=lowest.device)[:, None]
        t = _indices(self.cached, _capacity(call))
        entries = table[self.some][:, t // page_size].long()
        hidden = (t < lowest) | (t >= self.cached)
        hidden |= (t >= self._column(call.hole_starts, 0)) & (t < self._column(call.hole_stops, 0))
        if call.masks_pages:
            hidden |= (entries < 0) | (entries >= pages)
        at = (entries.masked_fill(hidden, 0), t % page_size)

        def read(cache: Tensor, descale: Tensor | None) -> Tensor:
            # Not every build of torch can index FP8.
            codes = cache.view(torch.uint8)[at].view(cache.dtype) if cache.element_size() == 1 else cache[at]
            if descale is None:
                return codes.float()
            return codes.float() * descale.expand(requests, kv_heads)[self.some][:, None, :, None]

        yield read(call.k_cache, call.k_descale), read(call.v_cache, call.v_descale), t.where(~hidden, -1)

    def _new(self, lowest: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        k, v = self.call.k_new, self.call.v_new
        if k is not None and v is not None and len(k):
            j = _indices(self.new, len(k))
            rows, t = (self.new_start + j).clamp(max=len(k) - 1), self.cached + j
            yield k[rows].float(), v[rows].float(), t.where((j < self.new) & (t >= lowest), -1)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """[b, s, Hq, D] in q's dtype, over keys [b, t, Hkv, D], with causality aligned bottom-right."""
    (batch, rows, heads, _), length = q.shape, k.shape[1]
    precise = torch.float64 if q.dtype == torch.float64 else torch.float32
    k, v, out = k.to(precise), v.to(precise), q.new_empty(q.shape)
    positions = torch.arange(length, device=q.device)
    last = torch.arange(rows, device=q.device)[None, :, None] + (length - rows if causal else length)
    step = max(1, _BUDGET // max(1, batch * heads * length))
    for row in range(0, rows, step):
        part = slice(row, row + step)
        out[:, part] = _attend(q[:, part].to(precise), k, v, positions <= last[:, part], scale)[0]
    return out


def _indices(counts: Tensor, bound: int) -> Tensor:
    """0, 1, ... up to the largest count where that is free to read, or else up to its bound."""
    return torch.arange(min(bound, int(counts.max())) if counts.is_cpu else bound, device=counts.device)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Output [b, s, Hq, Dv] and LSE [b, s, Hq] over keys [b, t, Hkv, D], of which [b, s, t] are visible."""
    scores = torch.einsum("bshgd,bthd->bshgt", q.unflatten(2, (k.shape[2], -1)), k).to(q.dtype) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~visible[:, :, None, None], -torch.inf)
    if sinks is not None:
        column = sinks.to(q.dtype).unflatten(0, (k.shape[2], -1, 1))
        scores = torch.cat([scores, column.expand(*scores.shape[:2], -1, -1, -1)], -1)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1)[..., : k.shape[1]].masked_fill((lse == -torch.inf)[..., None], 0)
    return torch.einsum("bshgt,bthd->bshgd", weights, v).to(q.dtype).flatten(2, 3), lse.flatten(2)
