"""Every built-in kernel compiles, links and loads with no GPU, under each config, and does not spill.

By default it builds those of `build_sample`. `pytest tests/ops/test_build.py --every-kernel` builds them all.
"""

import importlib.metadata
import pickle
import re
import runpy
import sys
from pathlib import Path

import pytest
import support
from build_sample import SHAPES, every, of_each_builder, sample

import jitattn
from jitattn.core.arch import ARCHITECTURES
from jitattn.core.artifact import Artifact
from jitattn.core.fields import Choice
from jitattn.core.keys import Variant
from jitattn.runtime import registry, settings
from jitattn.shapes import prebuild
from jitattn.shapes.needs import needed_by_calls

disassemble = runpy.run_path(str(support.ROOT / "benchmarks/budget.py"))["disassemble"]
LOAD = """
import pickle, sys, jitattn
from jitattn.runtime import manager
manager.default().provide(pickle.load(open(sys.argv[1], "rb")), wait=True)
print(jitattn.stats()["loaded"], "cutlass" in sys.modules)
"""


def digests(shapes):
    return {row["digest"] for row in jitattn.warmup(shapes, dry_run=True)["artifacts"]}


def choices(op):
    return {name: x.every() for name, x in registry.find(op).fields.items() if isinstance(x, Choice)}


def test_the_example_leaves_out_no_variant():
    kernels = [{"op": op, **choices(op)} for op in registry.built_in()]
    assert digests({**SHAPES, "kernels": kernels}) == digests(SHAPES)


def test_an_edit_to_an_sm90_kernel_leaves_sm120_cached():
    def sm90_sources(arch):
        sources = {name for item in needed_by_calls(SHAPES, arch) for name in item.inputs["sources"]}
        return {
            name for name in sources if name.endswith(("sm90", "producer", "producers", "mailbox", "turns"))
        }

    assert len(sm90_sources("sm90")) > 6 and not sm90_sources("sm120")


def check_hoppers_sass(rows):
    listings = {row["variant"]: disassemble(Path(row["path"])) for row in rows}
    assert sum("GMMA" in sass for sass in listings.values()) > 5
    assert [variant for variant, sass in listings.items() if serialised(sass)] == []
    for variant, sass in listings.items():
        assert not re.search(r"LDGSTS.*desc\[UR\d*[13579]\]", sass), f"a copy with no descriptor in {variant}"
        if re.search(r"(mla|paged_attention)\.sm90:", variant):
            offsets = re.findall(r"ARRIVES\.LDGSTSBAR\S* (\S+)", sass)
            assert offsets and "-" not in "".join(offsets), f"racecheck would misread {variant}"


def serialised(sass):
    """Whether the assembler waits after each wgmma of some kernel. It does so for all of a kernel's or none.

    A wgmma that ends a group names the scoreboard `gsb0`, and every product here takes several.
    """
    kernels = [re.findall(r"[HIQ]GMMA\..*;", text) for text in re.split(r"\.section\s+\.text\.", sass)]
    return any(all("gsb0" in line for line in products) for products in kernels if products)


@pytest.mark.compiler
def test_serialised_wgmmas_are_recognised(tmp_path):
    key = support.fill_key(0)
    artifacts = [Artifact(key, Variant("toys.wgmma:build", calls=calls)) for calls in (False, True)]
    sound, faulty = (disassemble(Path(row["path"])) for row in build(artifacts, tmp_path))
    assert not serialised(sound) and serialised(faulty) and serialised(sound + faulty)


def stack_bytes(folder):
    """Of each kernel in an entry. A kernel that spills registers has a stack frame."""
    library, cubin = (folder / "kernel.so").read_bytes(), folder / "kernel.cubin"
    cubin.write_bytes(library[library.index(b"\x7fELF", 1) :])
    tool = next(
        path for path in importlib.metadata.files("nvidia-cuda-cuobjdump") if path.name == "cuobjdump"
    )
    frames = re.findall(r"STACK:(\d+)", support.run(tool.locate(), "--dump-resource-usage", cubin).out)
    assert frames
    return [int(size) for size in frames]


@pytest.mark.compiler
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_candidate_fits_its_cards_shared_and_tensor_memory(arch):
    """With all of the blocks that it counts on an SM, for each of which the driver takes 1 KiB more."""
    variants = {x for op in registry.built_in() for x in support.every_choice(op, arch)[1]}
    attention = [x for x in variants if re.search(r"\.sm\d+(_fp8)?:", x.builder)]
    assert len(attention) > 10
    for variant in attention:
        module, function = variant.builder.split(":")
        launcher, _ = getattr(importlib.import_module(module), function)(**variant.params)
        for kernel in filter(None, (launcher.attention, getattr(launcher, "of_new_keys", None))):
            needed = variant.params.get("blocks_per_sm", 1) * (kernel.shared_bytes + 1024)
            assert needed <= ARCHITECTURES[arch].shared_kib * 1024, variant
            if ".sm100:" in variant.builder:
                assert 0 < variant.params.get("blocks_per_sm", 1) * kernel.tmem_columns <= 512, variant


def test_the_sample_has_every_builder_of_each_card_and_every_width_and_feature():
    def builders(artifacts):
        return [{x.variant.builder for x in artifacts(arch)} for arch in SHAPES["arch"]]

    def features(artifacts):
        variants = [x.variant for arch in SHAPES["arch"] for x in artifacts(arch)]
        names = {"dtype", "width", "value_width", "head_dim", "kv_format", "fp8_alignment", "split"}
        found = {(x.builder.split(".")[2], *pair) for x in variants for pair in x.params.items()}
        return {(folder, name, value) for folder, name, value in found if name in names or value is True}

    assert builders(sample) == builders(every) and features(sample) == features(every)


@pytest.mark.compiler
@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize("arch", SHAPES["arch"])
def test_every_kernel_builds_and_loads(arch, tmp_path, request):
    """The load is in a new process that cannot compile."""
    artifacts = every(arch) if request.config.getoption("every_kernel") else sample(arch)
    rows, wanted = build(artifacts, tmp_path / "cache"), tmp_path / "wanted"
    wanted.write_bytes(pickle.dumps([(x.key, x.variant) for x in artifacts]))
    variables = {"JITATTN_CACHE_DIR": tmp_path / "cache", "JITATTN_ON_MISS": "error"}
    loaded = support.run(sys.executable, "-c", LOAD, wanted, **variables)
    assert loaded.out.split() == [str(len(artifacts)), "False"], loaded.err
    assert spilling(rows) == []
    if arch == "sm90":
        check_hoppers_sass(rows)


def build(artifacts, cache):
    report = prebuild.build(settings.open_cache(cache), artifacts)
    assert report["built"] and prebuild.failures(report) == []
    return report["artifacts"]


def spilling(rows):
    return [row["variant"] for row in rows if any(stack_bytes(Path(row["path"]).parent))]


@pytest.mark.compiler
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("arch", ["sm103", "sm100@sm90"])
def test_the_tcgen05_kernels_build_for_b300_without_spills_and_for_the_emulator(arch, tmp_path, request):
    if "@" in arch and not request.config.getoption("every_kernel"):
        pytest.skip("only with --every-kernel")
    artifacts = [x for x in every(arch) if ".sm100:" in x.variant.builder]
    if not request.config.getoption("every_kernel"):  # the other builders have the same variants as on B200
        of_b200 = {x.variant for x in every("sm100")}
        artifacts = of_each_builder([x for x in artifacts if x.variant not in of_b200])
    rows = build(artifacts, tmp_path)
    assert "@" in arch or spilling(rows) == []


@pytest.mark.compiler
def test_the_mma_sync_kernels_need_nothing_after_sm80(tmp_path):
    kernels = [
        {"op": "sol_attn", "splits": 2, "precision": ["16bit", "int8"]},
        {"op": "mla_decode", "dtype": "fp8"},
        {"op": "mla_sparse_decode"},
        {"op": "mla_sparse_prefill"},
        {"op": "paged_attention", "head_dim": 64, "kv_dtype": "fp8", "softcap": True},
        {"op": "store_kv_cache", "kv_dtype": ["auto", "fp8"]},
    ]
    artifacts = of_each_builder(needed_by_calls({"kernels": kernels}, "sm80"))
    assert spilling(build(artifacts, tmp_path)) == []
