"""From a checked call to its plan: the kernel, the grid, the buffers and the launcher's arguments."""

import torch
from torch import Tensor

from jitattn.ops._shared.arguments import short_name
from jitattn.ops._shared.plans import Plan, Value
from jitattn.ops.mla import checks, formats
from jitattn.ops.mla.call import Decode, SparseDecode, SparsePrefill
from jitattn.ops.mla.config import (
    BLOCK_KEYS,
    MLA_DECODE,
    MLA_SPARSE_DECODE,
    MLA_SPARSE_PREFILL,
    VALUE_DIM,
    Config,
)

_LAUNCHERS = "jitattn.kernels.mla.launch"
_PARTIAL_WORDS = VALUE_DIM // 2 + 6  # a row in fp16, four gains, the LSE and the largest logit
_CUT_WORDS = 4
_FIXED_SPLITS = 16  # the most that the kernels give a token of a batch-invariant dense call
_INVARIANT_WORDS = 2**25  # of its workspace; tokens beyond that take further launches
_SPLITTING_KEYS = 128  # that a part gets through in the time that splits and their merge add
_FEW_ROUNDS = 2  # with as many tokens for each part, sparse prefill is not split, and needs no workspace


def decode(call: Decode, plan: Plan) -> None:
    (batch, tokens, heads, _), (_, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    if not call.k_cache.numel():
        return
    dtype = short_name(call.q.dtype)
    config, kernels = plan.select(MLA_DECODE, batch, tokens, heads, dtype, page_size, call.batch_invariant)
    if kernels is None:
        return
    rows = heads if call.batch_invariant else tokens * heads
    parts = _parts(plan, config, rows, kv_heads)
    if call.batch_invariant:
        fitting = _INVARIANT_WORDS // (_FIXED_SPLITS * _slot_words(rows))
        launches = -(-batch * tokens // max(1, fitting))
        _divide(plan, parts, _FIXED_SPLITS * -(-batch * tokens // launches), rows)
    else:
        _divide(plan, parts, _even_slots(parts), rows)
    plan.named.update(out=_out(call.out, plan), lse=plan.output("lse"))
    table = call.block_table
    plan.named["row_entries"] = table.shape[1]
    if checks.is_narrow(table):  # what lies beyond a view is no part of its layout, so each call asks
        plan.named["row_entries"] = plan.apply(checks.row_entries, table, is_tensor=False)
    plan.launch(kernels[0], f"{_LAUNCHERS}:DenseDecode", q=plan.rows(call.q), scale=call.softmax_scale)


def sparse_decode(call: SparseDecode, plan: Plan) -> None:
    (batch, tokens, heads, head_dim), topk = call.q.shape, call.indices.shape[2]
    name = checks.format_of(call.pools()[-1][0], call.kv_format)
    name = "auto" if name == formats.DEFAULTS[head_dim] else name
    config, kernels = plan.select(
        MLA_SPARSE_DECODE, batch, tokens, heads, topk, head_dim, "bf16", call.batch_invariant, name
    )
    if kernels is None:
        return
    topks = [indices.shape[2] for _, indices, _ in call.pools()]
    parts = _sparse_parts(plan, config, heads, batch * tokens, topks)
    lengths = [lengths for _, _, lengths in call.pools() if lengths is not None]
    whole = call.batch_invariant or (not lengths and _fill_parts(batch * tokens, sum(topks), parts))
    _divide(plan, parts, 0 if whole else _even_slots(parts), heads)
    caches = [plan.apply(Tensor.view, cache, torch.uint8) for cache, _, _ in call.pools()]
    _, extra_indices, extra_lengths = call.pools()[-1]  # the main pool stands in for an absent one
    plan.launch(
        kernels[0],
        f"{_LAUNCHERS}:SparseDecode",
        q=plan.rows(call.q),
        k_cache=caches[0],
        extra_k_cache=caches[-1],
        extra_indices=extra_indices,
        out=_out(call.out, plan),
        lse=plan.output("lse"),
        extra_topk=0 if call.extra_k_cache is None else extra_indices.shape[2],
        scale=call.softmax_scale,
        sinks=_sinks(call.attn_sink, plan),
        **plan.strided(call.topk_length, "lengths", "length_step"),
        **plan.strided(extra_lengths, "extra_lengths", "extra_length_step"),
    )


def sparse_prefill(call: SparsePrefill, plan: Plan) -> None:
    """Its tensors take the form of a decode whose batch is the query tokens."""
    tokens, heads, head_dim = call.q.shape
    config, kernels = plan.select(
        MLA_SPARSE_PREFILL, tokens, heads, call.indices.shape[2], head_dim, "bf16", call.batch_invariant
    )
    if kernels is None:
        return
    parts = _sparse_parts(plan, config, heads, tokens, [call.indices.shape[2]])
    whole = call.batch_invariant or tokens >= _FEW_ROUNDS * parts
    whole |= call.topk_length is None and _fill_parts(tokens, call.indices.shape[2], parts)
    _divide(plan, parts, 0 if whole else _even_slots(parts), heads)
    plan.launch(
        kernels[0],
        f"{_LAUNCHERS}:SparsePrefill",
        q=plan.apply(Tensor.unsqueeze, plan.rows(call.q), 1),
        kv=plan.rows(call.kv),
        out=plan.apply(Tensor.unsqueeze, _out(call.out, plan), 1),
        lse=plan.apply(Tensor.unsqueeze, plan.output("lse"), 2),
        max_logits=plan.apply(Tensor.unsqueeze, plan.output("max_logits"), 2),
        scale=call.sm_scale,
        sinks=_sinks(call.attn_sink, plan),
        **plan.strided(call.topk_length, "lengths", "length_step"),
    )


def _parts(plan: Plan, config: Config, rows: int, kv_heads: int) -> int:
    """How many thread blocks share the keys of one tile of rows, so that all tiles fill the GPU once."""
    tiles = kv_heads * -(-rows // kv_heads // config.tile_rows)
    return max(1, config.blocks_per_sm * plan.sm_count // (tiles * config.sharers))


def _sparse_parts(plan: Plan, config: Config, heads: int, requests: int, topks: list[int]) -> int:
    """No more than there are blocks of keys. With idle parts between them, busy ones would share SMs."""
    return min(_parts(plan, config, heads, 1), requests * sum(-(-topk // BLOCK_KEYS) for topk in topks))


def _fill_parts(requests: int, keys: int, parts: int) -> bool:
    """Whether whole requests of one length leave the parts so little idle that splits would not pay."""
    return -requests % parts * keys <= _SPLITTING_KEYS * parts


def _even_slots(parts: int) -> int:
    """A part may end one request and start another."""
    return 2 * parts if parts > 1 else 0


def _slot_words(rows: int) -> int:
    return rows * _PARTIAL_WORDS + _CUT_WORDS


def _divide(plan: Plan, parts: int, slots: int, rows: int) -> None:
    """Name the parts, and a workspace with `slots` partial results of a request's `rows` rows."""
    workspace = plan.new((slots * _slot_words(rows),), torch.float32) if slots else None
    plan.named.update(parts=parts, slots=slots, workspace=workspace)


def _out(given: Tensor | None, plan: Plan) -> Value:
    """The kernels write a contiguous tensor, in which even an axis of size 1 has its usual stride."""
    if given is None or not given.is_contiguous() or given.data_ptr() % 16:
        return plan.output("out", in_place=False)
    out, strides = plan.output("out"), given.view(-1).view(given.shape).stride()
    return out if given.stride() == strides else plan.apply(Tensor.as_strided, out, given.shape, strides)


def _sinks(sinks: Tensor | None, plan: Plan) -> Value | None:
    return sinks if sinks is None or sinks.is_contiguous() else plan.apply(Tensor.contiguous, sinks)
