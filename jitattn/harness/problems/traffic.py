"""A server's steps, drawn at random: no two requests of a real one have the same length."""

import math
from random import Random
from typing import Any

MAX_CONTEXT = 128 * 1024
MAX_STEP_BYTES = 4 << 30  # of keys and values; a larger step is drawn again
CONTEXTS = ("log-normal", "equal", "one long")
MAX_DRAFTS = 8
_PAGE_SIZES = (1, 16, 32, 64, 128, 256)
_MODELS = {  # heads, KV heads and their dimension
    "Llama 3 8B": (32, 8, 128),
    "Llama 3 70B": (64, 8, 128),
    "Llama 3.2 1B": (32, 8, 64),
    "Qwen2.5 7B": (28, 4, 128),
    "Qwen2.5 32B": (40, 8, 128),
    "Qwen3 235B": (64, 4, 128),
    "Qwen3-Next": (16, 2, 256),
    "Gemma 3 12B": (16, 8, 256),
    "gpt-oss": (64, 8, 64),
}


def _between(draw: Random, low: int, high: int) -> int:
    """Each doubling is as likely as any other."""
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def log_normal(draw: Random, requests: int, median: int, sigma: float) -> list[int]:
    return [min(MAX_CONTEXT, math.ceil(median * draw.lognormvariate(0, sigma))) for _ in range(requests)]


def contexts(draw: Random, requests: int, kind: str) -> list[int]:
    """The tokens that each request has before its step."""
    if kind == "log-normal":
        return log_normal(draw, requests, _between(draw, 300, 8000), draw.uniform(0.3, 1.4))
    if kind == "equal":
        return [_between(draw, 300, 8000)] * requests
    lengths = log_normal(draw, requests, _between(draw, 300, 2000), 0.3)
    lengths[draw.choice((0, -1))] = _between(draw, MAX_CONTEXT // 4, MAX_CONTEXT)
    return lengths


def with_queries(before: list[int], queries: tuple[int, ...]) -> tuple[int, ...]:
    """The keys of each request during its step."""
    return tuple(max(n, min(MAX_CONTEXT, length + n)) for length, n in zip(before, queries, strict=True))


def step(draw: Random) -> tuple[str, dict[str, Any]]:
    """A step's kind in words, and its fields."""
    requests = _between(draw, 1, 256)
    (context,) = draw.choices(CONTEXTS, (3, 1, 1))
    (kind,) = draw.choices(("decode", "drafts", "chunks"), (5, 2, 3))
    queries = [draw.randint(2, MAX_DRAFTS) if kind == "drafts" else 1] * requests
    if kind == "chunks":  # engines put them last
        for request in range(max(0, requests - draw.randint(1, 2)), requests):
            queries[request] = _between(draw, 64, 2048)
    heads, kv_heads, head_dim = draw.choice(list(_MODELS.values()))
    ranks = draw.choice([n for n in (1, 2, 4, 8) if heads % n == 0])
    kv_heads, fp8 = max(1, kv_heads // ranks), draw.random() < 0.3
    lengths = with_queries(contexts(draw, requests, context), tuple(queries))
    if sum(lengths) * kv_heads * head_dim * (2 if fp8 else 4) > MAX_STEP_BYTES:
        return step(draw)
    sizes = {"heads": heads // ranks, "kv_heads": kv_heads, "head_dim": head_dim}
    cache = {"fp8": fp8, "page_size": draw.choice(_PAGE_SIZES), "width": MAX_CONTEXT}
    return f"{kind}, {context}", {"queries": tuple(queries), "lengths": lengths, **sizes, **cache}
