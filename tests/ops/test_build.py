"""Every built-in kernel compiles, links and loads with no GPU, under each config, and does not spill.

By default each architecture builds a sample of the dtypes, widths and features.
`pytest tests/ops/test_build.py --every-kernel` builds them all.
"""

import importlib.metadata
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import support
import yaml

import jitattn
from jitattn.core.arch import ARCHITECTURES
from jitattn.core.artifact import Artifact
from jitattn.core.fields import Choice
from jitattn.core.keys import Variant
from jitattn.ops._shared.tiling import Tiling
from jitattn.runtime import manager, registry, settings
from jitattn.shapes import prebuild
from jitattn.shapes.needs import needed_by, needed_by_calls

SHAPES = yaml.safe_load((support.ROOT / "examples/every-kernel.yaml").read_text())
disassemble = runpy.run_path(str(support.ROOT / "benchmarks/budget.py"))["disassemble"]
# The two 16-bit types differ only in an instruction's suffix. Each family meets both, on some operator.
HALF = {"sm100": "fp16"}
# Paged attention has hundreds of variants, so the architectures share out its widths and features.
PAGED = {
    "sm90": [
        {"head_dim": [128, 512]},
        {"head_dim": [128, 256], "kv_dtype": "fp8"},
        {"head_dim": 64, "dtype": "fp16", "softcap": True, "batch_invariant": True},
        {"op": "varlen_attention", "head_dim": [72, 80]},
        {"op": "varlen_attention", "head_dim": 192, "value_dim": 128},
    ],
    "sm100": [{"head_dim": [96, 256]}, {"head_dim": 256, "kv_dtype": "fp8", "softcap": True}],
    "sm120": [
        {"head_dim": [128, 256]},
        {"head_dim": 56, "kv_dtype": "fp8", "softcap": True, "query_masks": True},
    ],
}
# sm90 builds most choices of the other operators. sm100 and sm120 have many configs, and share these out.
SHARES = {
    "sm90": {"mla_sparse_decode": [{"head_dim": [576, 512]}, {"head_dim": 512, "kv_format": "V41_FP4"}]},
    "sm100": {
        "sol_attn": [{"splits": 2}, {"splits": 1, "head_dim": 64}, {"splits": 2, "precision": "int8"}],
        "mla_sparse_decode": [{"head_dim": 576, "kv_format": "NVFP4"}],
        "mla_sparse_prefill": [{"head_dim": 512}],
    },
    "sm120": {
        "sol_attn": [{"splits": 1, "precision": ["16bit", "int8"]}, {"splits": 2, "head_dim": 64}],
        "mla_sparse_decode": [{"head_dim": 512}],
        "mla_sparse_prefill": [{"head_dim": 576}],
    },
}


def digests(shapes):
    return {row["digest"] for row in jitattn.warmup(shapes, dry_run=True)["artifacts"]}


def choices(op):
    return {name: x.every() for name, x in registry.find(op).fields.items() if isinstance(x, Choice)}


def test_the_example_leaves_out_no_variant():
    every = [{"op": op, **choices(op)} for op in registry.built_in()]
    assert digests({**SHAPES, "kernels": every}) == digests(SHAPES)


def test_an_edit_to_an_sm90_kernel_leaves_sm120_cached():
    def sm90_sources(arch):
        sources = {name for item in needed_by_calls(SHAPES, arch) for name in item.inputs["sources"]}
        return {name for name in sources if name.endswith(("sm90", "producer", "producers", "mailbox"))}

    assert len(sm90_sources("sm90")) > 6 and not sm90_sources("sm120")


def sample(arch):
    """With one of the 16-bit types. The combine's nine pairs of dtypes are cut to two."""
    half = HALF.get(arch, "bf16")
    kernels = [{"op": "combine", "dtype": half, "out_dtype": "fp32"}]
    kernels += [{"op": "paged_attention", "dtype": half, **fields} for fields in PAGED[arch]]
    for op in sorted(registry.built_in().keys() - {"paged_attention", "varlen_attention"}):
        fields = choices(op)
        if half in fields["dtype"]:
            fields["dtype"] = [x for x in fields["dtype"] if x == half or x not in ("bf16", "fp16")]
        if op == "combine":
            fields = {"dtype": "fp32", "out_dtype": half}
        shares = SHARES.get(arch, {}).get(op, [fields])
        kernels += [{"op": op, "dtype": fields["dtype"], **share} for share in shares]
    return kernels


def load(kernels):
    jitattn.preload({"kernels": kernels})
    candidates = needed_by([{"kernels": kernels}], candidates=True)
    manager.default().provide([(x.key, x.variant) for x in candidates], wait=True)
    print(jitattn.stats()["loaded"], "cutlass" in sys.modules)


def build_and_load(kernels, arch, cache):
    """The load is in a new process that cannot compile."""
    kernels = [{**entry, "arch": arch} for entry in kernels]
    report = jitattn.warmup({"kernels": kernels}, cache_dir=cache, candidates=True)
    variables = {"JITATTN_CACHE_DIR": cache, "JITATTN_ON_MISS": "error"}
    loaded = support.run(sys.executable, __file__, json.dumps(kernels), **variables)
    assert report["built"] > 0 and loaded.out.split() == [str(report["built"]), "False"], loaded.err
    assert spilling(report["artifacts"]) == []
    if arch == "sm90":
        listings = {row["variant"]: disassemble(Path(row["path"])) for row in report["artifacts"]}
        assert sum("GMMA" in sass for sass in listings.values()) > 5
        assert [variant for variant, sass in listings.items() if serialised(sass)] == []
        for variant, sass in listings.items():
            assert not re.search(r"LDGSTS.*desc\[UR\d*[13579]\]", sass), (
                f"a copy with no descriptor in {variant}"
            )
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


@pytest.mark.parametrize("arch", SHAPES["arch"])
def test_the_sample_has_every_builder(arch):
    sampled, every = (
        {x.variant.builder for x in needed_by([{"kernels": kernels}], arch, candidates=True)}
        for kernels in (sample(arch), SHAPES["kernels"])
    )
    assert every - sampled == ({"jitattn.kernels.paged_attention.sm100:build"} if arch == "sm100" else set())


def test_the_samples_have_every_width_and_feature_of_paged_attention():
    def features(kernels):
        variants = [
            x.variant
            for arch in SHAPES["arch"]
            for x in needed_by_calls({"arch": arch, "kernels": kernels(arch)})
        ]
        params = [x.params.items() for x in variants if "paged_attention" in x.builder]
        return {pair for pairs in params for pair in pairs if pair[0] not in Tiling._fields}

    assert features(sample) == features(lambda arch: SHAPES["kernels"])


@pytest.mark.compiler
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("arch", SHAPES["arch"])
def test_every_kernel_builds_and_loads(arch, tmp_path, request):
    every = request.config.getoption("every_kernel")
    build_and_load(SHAPES["kernels"] if every else sample(arch), arch, tmp_path)


def build(artifacts, cache):
    report = prebuild.build(settings.open_cache(cache), artifacts)
    assert report["built"] and prebuild.failures(report) == []
    return report["artifacts"]


def spilling(rows):
    return [row["variant"] for row in rows if any(stack_bytes(Path(row["path"]).parent))]


def tcgen05_sample(artifacts, arch):
    """For sm103, each builder. For sm100, each width of paged attention, which the test above lacks."""
    if arch == "sm100":
        artifacts = [x for x in artifacts if "paged_attention" in x.variant.builder]
    groups = {}
    for item in artifacts:
        groups.setdefault(
            item.variant.params["width"] if arch == "sm100" else item.variant.builder, []
        ).append(item)
    # A stride through each group, so that the sample has a mix of dtypes, features and configs.
    return [group[(7 * number - 1) % len(group)] for number, group in enumerate(groups.values())]


@pytest.mark.compiler
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("arch", ["sm100", "sm103", "sm100@sm90"])
def test_the_tcgen05_kernels_build_for_each_card_without_spills_and_for_the_emulator(arch, tmp_path, request):
    artifacts = [x for x in needed_by([SHAPES], arch, candidates=True) if ".sm100:" in x.variant.builder]
    if not request.config.getoption("every_kernel"):
        if "@" in arch:
            pytest.skip("only with --every-kernel")
        artifacts = tcgen05_sample(artifacts, arch)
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
    of_each_builder = {x.variant.builder: x for x in needed_by_calls({"kernels": kernels}, "sm80")}
    assert spilling(build(list(of_each_builder.values()), tmp_path)) == []


if __name__ == "__main__":
    load(json.loads(sys.argv[1]))
