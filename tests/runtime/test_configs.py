"""Named configs: the choice among them, and the rules that the built-in operators' configs keep."""

import itertools
import threading
from dataclasses import dataclass

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import values, wait_until, warnings_in

import jitattn
from jitattn import Choice, KernelKey, Size, Variant
from jitattn.core import arch
from jitattn.core.fields import band
from jitattn.runtime import manager, registry
from jitattn.runtime.configs import NamedConfig
from jitattn.runtime.operator import Operator
from jitattn.shapes.needs import needed_by_calls


@dataclass(frozen=True)
class Tile(NamedConfig):
    rows: int


SMALL, LARGE, HOPPER = Tile("small", "sm80", 16), Tile("large", "sm80", 32), Tile("hopper", "sm90", 64)


def candidates(key):
    fitting = [SMALL] if key.tokens * key.heads <= 16 else [LARGE, SMALL]
    return fitting + [HOPPER] * (HOPPER.family in arch.ARCHITECTURES[key.arch].families)


TILED = Operator(
    "tiled",
    lambda key, config: [Variant("toys.fill:build", value=config.rows)],
    dict.fromkeys(("tokens", "heads"), Size(edges=tuple(range(2, 18)))),
    configs=candidates,
    shape_class=lambda key: "any",
)


def selected(*call):
    config, functions = TILED.select(*call)
    assert (TILED.config_of(*call), TILED.load(*call)) == (config, functions)
    return config, *values(functions)


@pytest.mark.usefixtures("gpus", "compiles")
def test_a_forced_config_serves_the_keys_that_it_fits_until_the_block_ends():
    manager.default().stand_ins = False
    calls = [(0, 2, 8), (0, 3, 8), (1, 3, 8)]
    defaults = [(SMALL, 16), (LARGE, 32), (LARGE, 32)]
    assert [selected(*call) for call in calls] == defaults
    with TILED.force("hopper"):
        with TILED.force("small"):
            assert [selected(*call) for call in calls] == [(SMALL, 16)] * 3
        assert [selected(*call) for call in calls] == [(HOPPER, 64), (HOPPER, 64), (LARGE, 32)]
    assert [selected(*call) for call in calls] == defaults


@pytest.mark.usefixtures("gpus")
def test_a_stand_in_serves_at_once_and_the_next_process_has_the_best_config(compiles, caplog):
    assert selected(0, 2, 8) == (SMALL, 16)
    release = threading.Event()
    compiles.before = lambda artifact: release.wait(30)
    caplog.clear()
    assert [selected(0, 3, 8), selected(0, 4, 8)] == [(SMALL, 16)] * 2 and len(warnings_in(caplog)) == 1
    assert (jitattn.stats()["misses"], jitattn.stats()["compiles"]) == (1, 1)
    release.set()
    wait_until(lambda: jitattn.stats()["compiles"] == 2)
    assert selected(0, 5, 8) == (SMALL, 16)
    manager.reset()
    assert selected(0, 3, 8) == (LARGE, 32) and len(compiles.done) == 2


@pytest.mark.usefixtures("gpus", "compiles")
def test_a_remote_gives_the_best_config_that_it_has(store, tmp_path, monkeypatch):
    def on_a_new_host(folder):
        variables = {"CACHE_DIR": tmp_path / folder, "REMOTE": store.root, "ON_MISS": "error"}
        for name, value in variables.items():
            monkeypatch.setenv(f"JITATTN_{name}", str(value))
        manager.reset()
        return [selected(0, 3, 8)[0], selected(0, 2, 8)[0]]

    selected(0, 2, 8)
    assert on_a_new_host("first") == [SMALL, SMALL]
    jitattn.warmup({"arch": "sm90", "kernels": [{"op": "tiled"}]}, cache_dir=store.root)
    assert on_a_new_host("second") == on_a_new_host("first") == [LARGE, SMALL]


def test_an_unknown_config_is_refused():
    with pytest.raises(ValueError, match="has no config 'smal'; did you mean 'small'"), TILED.force("smal"):
        pass


@pytest.mark.usefixtures("gpus", "compiles")
def test_a_repeated_call_chooses_nothing_and_counts_as_a_hit(monkeypatch):
    first = TILED.select(0, 2, 8)
    monkeypatch.setattr(TILED, "candidates", None)
    assert TILED.select(0, 2, 8) == first
    assert jitattn.stats()["hits"]["memory"] == 1


ranges = st.tuples(st.integers(1, 20), st.integers(1, 20)).map(sorted)


@given(tokens=ranges, heads=ranges)
def test_ranges_are_covered_where_the_default_depends_on_a_product(tokens, heads):
    entry = {name: {"min": low, "max": high} for name, (low, high) in (("tokens", tokens), ("heads", heads))}
    planned = {
        item.variant for item in needed_by_calls({"arch": "sm90", "kernels": [{"op": "tiled", **entry}]})
    }
    keys = [
        KernelKey("tiled", "sm90", tokens=t, heads=h)
        for t in range(tokens[0], tokens[1] + 1)
        for h in range(heads[0], heads[1] + 1)
    ]
    assert planned == {variant for key in keys for variant in TILED.rule(key)}


def test_a_band_names_its_ends():
    names = [band("n", size, (2, 17)) for size in (1, 2, 16, 17, 99)]
    assert names == ["n=1", "n=2..16", "n=2..16", "n=17..", "n=17.."]


def any_value(field):
    if isinstance(field, Choice):
        return st.sampled_from(field.values)
    low, high = -(-field.min // field.multiple_of), field.max // field.multiple_of
    small = [st.integers(low, min(high, limit)) for limit in (8, 200, 40_000, high)]
    return st.one_of(small).map(lambda n: n * field.multiple_of)


@pytest.mark.parametrize("op", registry.built_in())
@given(data=st.data())
def test_a_built_in_operators_choices_change_only_at_its_edges(op, data):
    """Otherwise a warmed range could miss, and a call could take the kernels of another size."""
    operator, name = registry.find(op), data.draw(st.sampled_from(list(arch.TARGETS)))
    sizes = {word: data.draw(any_value(field), label=word) for word, field in operator.fields.items()}
    starts = {
        word: max(x for x in field.every() if x <= sizes[word]) if isinstance(field, Size) else sizes[word]
        for word, field in operator.fields.items()
    }

    def choices(key):
        try:
            configs = [(config, operator.variants(key, config)) for config in operator.candidates(key)]
        except ValueError:
            return "refused"
        return operator.shape_class(key), configs

    assert choices(KernelKey(op, name, **sizes)) == choices(KernelKey(op, name, **starts))


@pytest.mark.parametrize("op", registry.built_in())
@pytest.mark.parametrize("name", ["sm80", "sm90", "sm100", "sm120"])
def test_a_cache_that_was_warmed_for_one_size_serves_every_other(op, name, monkeypatch):
    operator, stand_in = registry.find(op), support.StandIn.library(0)
    monkeypatch.setattr("jitattn.compiler.pool.Pool.compile", lambda *_: (stand_in, 0))
    monkeypatch.setattr(arch, "_card", lambda device: name)
    monkeypatch.setenv("JITATTN_ON_MISS", "error")
    sizes = {
        word: operator.fields[word].every()
        for word in ("batch", "tokens", "heads")
        if word in operator.fields
    }
    first = next(operator.every_key(name)).fields
    jitattn.warmup({"arch": name, "kernels": [{"op": op, **first}]})
    for combination in itertools.product(*sizes.values()):
        assert operator.load(0, *(first | dict(zip(sizes, combination, strict=True))).values())
    assert jitattn.stats()["misses"] == 0


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize(("warmed", "taken"), [([1], [1, 1]), ([2], [4, 2]), ([1, 2], [4, 1])])
def test_sol_attns_auto_takes_the_splits_that_are_cached(monkeypatch, warmed, taken):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("jitattn.compiler.pool.Pool.compile", lambda *_: (support.StandIn.library(0), 0))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 0, raising=False)
    monkeypatch.setattr(arch, "sm_count", lambda device: 1000)
    monkeypatch.setenv("JITATTN_ON_MISS", "error")
    jitattn.warmup({"arch": "sm90", "kernels": [{"op": "sol_attn", "splits": warmed}]})
    seen, load = [], manager.Manager.load_variants

    def load_variants(self, key, variants):
        seen.append(key.splits)
        return tuple(lambda *_: None for _ in load(self, key, variants))

    monkeypatch.setattr(manager.Manager, "load_variants", load_variants)
    for heads in (1, 16):
        q = torch.empty(1, 8192, heads, 128, dtype=torch.bfloat16)
        jitattn.sol_attn(q, q, q, kv_splits="auto")
    assert seen == taken


@pytest.mark.parametrize("op", registry.built_in())
@pytest.mark.parametrize("name", arch.TARGETS)
def test_candidates_have_distinct_names_and_a_family_that_runs_there(op, name):
    lists, _ = support.every_choice(op, name)
    assert lists
    for configs in lists:
        assert len({config.name for config in configs}) == len(configs) > 0
        assert {config.family for config in configs} <= {"", *arch.ARCHITECTURES[name].families}
