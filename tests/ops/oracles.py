"""What each operator computes, by its definition: loops and explicit masks, in fp64 on the CPU.

Nothing here comes from jitattn. CPU tensors are served by the references, so these judge those.
"""

import itertools
import math

import torch


def softmax_attention(q, keys, values, scale, visible=None):
    """q [..., s, d] over keys [..., t, d]: the output, the LSE and the largest score, or 0, -inf and -inf."""
    scores = scale * q.double() @ keys.double().mT
    if visible is not None:
        scores = scores.where(visible, -math.inf)
    top = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    weights = (scores - top.nan_to_num(neginf=0)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights @ values.double() / total.where(total != 0, 1), (top + total.log())[..., 0], top[..., 0]


def _gather(cache, table, length):
    """[length, heads, d] from the pages that a request's row of the table lists."""
    size = cache.shape[1]
    pages = [cache[page].double() for page in table[: math.ceil(length / size)]]
    return torch.cat([cache[:0].flatten(0, 1).double(), *pages])[:length]


def _visible(queries, keys, causal, window_size, block=1, prefix=0):
    """[queries, keys], where the queries are the last positions."""
    visible, (left, right) = torch.ones(queries, keys, dtype=torch.bool), window_size
    for i, position in enumerate(range(keys - queries, keys)):
        if causal:
            limit = prefix if position < prefix else block * (position // block + 1)
            visible[i, limit:] = False
        if left != -1:
            visible[i, : max(0, position - left)] = False
        if right != -1:
            visible[i, max(0, position + right + 1) :] = False
    return visible


def _with_query_masks(visible, rows, spans, tree_mask):
    queries, keys = visible.shape
    for i, (first, last) in enumerate([] if spans is None else spans[rows].tolist()):
        if last >= 0:
            visible[i, first if first >= 0 else max(0, keys - queries + i) : last + 1] = True
    for i, bits in enumerate([] if tree_mask is None else tree_mask[rows].tolist()):
        hidden = [keys - queries + j for j in range(min(queries, 64)) if not bits >> j & 1]
        visible[i, [key for key in hidden if key >= 0]] = False
    return visible


def _heads_attention(q, keys, values, visible, softmax_scale, softcap, sinks):
    """q [s, Hq, D] over keys [t, Hkv, D]: out [s, Hq, Dv] and the LSE [Hq, s]. A sink is a key of value 0."""
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    keys, values = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = scale * q.double().transpose(0, 1) @ keys.permute(1, 2, 0)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = torch.nn.functional.pad(scores.where(visible, -math.inf), (0, 1), value=-math.inf)
    if sinks is not None:
        scores[:, :, -1] = sinks.double()[:, None]
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top.nan_to_num(neginf=0)).exp()
    total = weights.sum(-1, keepdim=True)
    out = weights[..., :-1] @ values.transpose(0, 1) / total.where(total != 0, 1)
    return out.transpose(0, 1), (top + total.log())[..., 0]


def _cached_tokens(cache, table, positions, descale):
    """[len(positions), Hkv, D] in fp64. No other token, and no other entry of the table, is read."""
    at = table.long()[positions // cache.shape[1]], positions % cache.shape[1]
    if cache.dtype != torch.float8_e4m3fn:
        return cache[at].double()
    return _E4M3[cache.view(torch.uint8)[at].long()].double() * descale.double()[:, None]


def paged_attention(
    q,
    k_cache,
    v_cache,
    k_new=None,
    v_new=None,
    *,
    cu_seqlens_q,
    cache_seqlens=None,
    page_table=None,
    seqused_q=None,
    softmax_scale=None,
    causal=False,
    causal_block_size=1,
    prefix_lens=None,
    window_size=(-1, -1),
    spans=None,
    tree_mask=None,
    softcap=0.0,
    sinks=None,
    k_descale=None,
    v_descale=None,
    max_seqlen_q=None,
    num_splits=None,
):
    """`max_seqlen_q` and `num_splits` change nothing."""
    out = torch.zeros(*q.shape[:2], (v_new if v_cache is None else v_cache).shape[-1])
    lse = torch.full((q.shape[1], len(q)), -math.inf)
    for r, (start, stop) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        live = stop - start if seqused_q is None else int(seqused_q[r])
        rows, cached = slice(start, start + live), 0 if k_cache is None else int(cache_seqlens[r])
        prefix = 0 if prefix_lens is None else int(prefix_lens[r])
        visible = _visible(
            live, cached + live * (k_new is not None), causal, window_size, causal_block_size, prefix
        )
        visible = _with_query_masks(visible, rows, spans, tree_mask)
        seen, keys, values = visible.any(0).nonzero()[:, 0], [], []
        for found, cache, new, descale in (
            (keys, k_cache, k_new, k_descale),
            (values, v_cache, v_new, v_descale),
        ):
            if cache is not None:
                table = torch.tensor([r]) if page_table is None else page_table[r]
                factors = torch.ones(len(cu_seqlens_q) - 1, cache.shape[2]) * (
                    1 if descale is None else descale
                )
                found.append(_cached_tokens(cache, table, seen[seen < cached], factors[r]))
            if new is not None:
                found.append(new[rows][seen[seen >= cached] - cached].double())
        out[rows], lse[:, rows] = _heads_attention(
            q[rows], torch.cat(keys), torch.cat(values), visible[:, seen], softmax_scale, softcap, sinks
        )
    return out, lse


def varlen_attention(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q=None,
    max_seqlen_k=None,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    spans=None,
    tree_mask=None,
    softcap=0.0,
    sinks=None,
):
    out, lse = torch.zeros(*q.shape[:2], v.shape[2]), torch.full((q.shape[1], len(q)), -math.inf)
    bounds = (itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k))
    for (start, stop), (first, last) in zip(*bounds, strict=True):
        visible = _visible(stop - start, last - first, causal, window_size)
        visible = _with_query_masks(visible, slice(start, stop), spans, tree_mask)
        seen = visible.any(0).nonzero()[:, 0]
        out[start:stop], lse[:, start:stop] = _heads_attention(
            q[start:stop], k[first + seen], v[first + seen], visible[:, seen], softmax_scale, softcap, sinks
        )
    return out, lse


def _latent_attention(q, keys, scale, sink=None):
    """MLA's conventions: a key's first 512 elements are its value, and no keys give an LSE of +inf."""
    out, lse, top = softmax_attention(q, keys, keys[:, :512], scale)
    if not len(keys):
        return out, -lse, top
    return out if sink is None else out / (1 + (sink - lse).exp())[:, None], lse, top


def dense_decode(q, k_cache, block_table, cache_seqlens, scale, causal, descale_q=None, descale_k=None):
    batch, tokens, heads, _ = q.shape
    group = heads // k_cache.shape[2]
    out, lse = torch.empty(batch, tokens, heads, 512), torch.empty(batch, heads, tokens)
    for b, length in enumerate(cache_seqlens.tolist()):
        queries, keys = q[b].double(), _gather(k_cache, block_table[b].tolist(), length)
        if descale_q is not None:
            queries, keys = queries * descale_q[b % len(descale_q)], keys * descale_k[b % len(descale_k)]
        for i, kv_head in itertools.product(range(tokens), range(k_cache.shape[2])):
            seen = keys[: max(0, length - tokens + i + 1) if causal else length, kv_head]
            some = slice(kv_head * group, (kv_head + 1) * group)
            out[b, i, some], lse[b, some, i], _ = _latent_attention(queries[i, some], seen, scale)
    return out, lse


def _e4m3(code):
    sign, exponent, fraction = -1 if code & 128 else 1, code >> 3 & 15, code & 7
    if (exponent, fraction) == (15, 7):
        return math.nan
    return sign * (fraction / 8 * 2**-6 if exponent == 0 else (1 + fraction / 8) * 2 ** (exponent - 7))


_E4M3 = torch.tensor([_e4m3(code) for code in range(256)])


_E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def cached_tokens(cache, indices, kv_format=None, interleaved=False):
    """The keys of these tokens of a sparse decode's cache, read from its bytes."""
    data, size, width = cache.view(torch.uint8).flatten(1), cache.shape[1], cache.shape[3]
    indices = torch.tensor(indices, dtype=torch.int64)[:, None]
    page, slot, element = indices // size, indices % size, torch.arange(512)

    def read(start, offsets):
        return data[page, start + offsets]

    def e2m1(start):
        return _E2M1[(read(start, element // 2).long() >> 4 * (element % 2)) & 15]

    def e4m3(start, offsets):
        return _E4M3[read(start, offsets).long()]

    def e8m0(start, offsets):
        codes = read(start, offsets).double()
        return (2.0 ** (codes - 127)).masked_fill(codes == 255, math.nan)

    def bf16(start, count):
        return read(start, torch.arange(2 * count)).view(torch.bfloat16)

    at, plain = width * slot, []
    if width == 656 or kv_format == "V32_NO_ROPE":
        values, plain = e4m3(at, element), [bf16(at + 528, 64)] if width == 656 else []
        scales = read(at + 512, torch.arange(16)).view(torch.float32)[:, element // 128]
    elif width == 584:
        values, plain = e4m3(576 * slot, element[:448]), [bf16(576 * slot + 448, 64)]
        scales = e8m0(576 * size + 8 * slot, element[:448] // 64)
    elif width == 352:
        values, plain = e2m1(at), [e4m3(at + 256, element[:64]).bfloat16()]
        scales = e4m3(at + 320, element // 16 % 4 * 8 + element // 64)
    elif width == 528:
        values = e4m3(at if interleaved else 512 * slot, element)
        scales = e8m0(at + 512 if interleaved else 512 * size + 16 * slot, element // 32)
    else:
        values = e2m1(at if interleaved else 256 * slot)
        scales = e4m3(at + 256 if interleaved else 256 * size + 32 * slot, element // 16)
    return torch.cat([(values * scales.bfloat16()).bfloat16(), *plain], 1)


def _selected(indices, count, lengths, row):
    return [t for t in indices.tolist()[: None if lengths is None else int(lengths[row])] if 0 <= t < count]


def sparse_decode(q, pools, scale, sink, *layout):
    batch, tokens, heads, _ = q.shape
    out, lse = torch.empty(batch, tokens, heads, 512), torch.empty(batch, heads, tokens)
    for b, i in itertools.product(range(batch), range(tokens)):
        keys = [
            cached_tokens(cache, _selected(indices[b, i], len(cache) * cache.shape[1], lengths, b), *layout)
            for cache, indices, lengths in pools
        ]
        out[b, i], lse[b, :, i], _ = _latent_attention(q[b, i], torch.cat(keys), scale, sink)
    return out, lse


def sparse_prefill(q, kv, indices, scale, sink, lengths):
    """The output, the largest scores and the LSE, in natural units."""
    rows = [
        _latent_attention(q[i], kv[_selected(indices[i, 0], len(kv), lengths, i), 0], scale, sink)
        for i in range(len(q))
    ]
    out, lse, top = map(torch.stack, zip(*rows, strict=True))
    return out, top, lse


class Sol:
    """The three steps of one head, under the names of the reference's."""

    @staticmethod
    def forced_blocks(queries, keys, sink=range(0), dense=False):
        """`sink` is a range of keys. A query block's own key block is the one that starts nearest to it."""
        sink_blocks, rows = {token // 64 for token in sink}, []
        for first in range(keys - queries, keys, 64):
            own = max(range(keys // 64 + 2), key=lambda j: (-abs(64 * j - first), j))
            sees_all = dense and any(token in sink for token in range(first, first + 64))
            rows.append([abs(own - j) <= 1 or j in sink_blocks or sees_all for j in range(-(-keys // 64))])
        return torch.tensor(rows)

    @staticmethod
    def _key_means(k):
        return torch.stack([block.mean(0) for block in k.double().split(64)]).to(k.dtype).double()

    @staticmethod
    def margins(q, k, scale, tau, exact_threshold):
        means, rows = Sol._key_means(k), []
        covariance = torch.cov(means.T, correction=0)
        covariance = covariance if exact_threshold else covariance * torch.eye(k.shape[1])
        for block in q.double().split(64):
            query = scale * math.log2(math.e) * block.mean(0)
            deviation = (query @ covariance @ query + 1e-6).sqrt()
            threshold = query @ means.mean(0) + tau * deviation
            rows.append((means @ query - threshold) / deviation)
        return torch.stack(rows)

    @staticmethod
    def attend(q, k, v, exact, scale):
        """An approximated block is as many copies of one key and one value as it has tokens."""
        means, rows = Sol._key_means(k), []
        for queries, route in zip(q.split(64), exact.tolist(), strict=True):
            keys, values = k.double(), v.double()
            for j in (j for j, is_exact in enumerate(route) if not is_exact):
                block = slice(64 * j, 64 * j + 64)
                keys[block] = means[j]
                values[block] = values[block].sum(0).to(v.dtype).double() / len(values[block])
            rows.append(softmax_attention(queries, keys, values, scale)[0])
        return torch.cat(rows).float()
