"""A sample of the sweep: one architecture of each kind that has its own way to go wrong."""

import pytest

pytest.importorskip("transformers")

import sweep_transformers as sweep

from jitattn.integrations.transformers import kernels

# The verdict, and whether any call reaches the kernels' path.
SAMPLE = {
    "llama": ("right", True),
    "gemma4_text": ("right", True),  # drops queries for logits_to_keep
    "paligemma": ("right", True),  # a causal mask for layers that are not marked causal
    "bart": ("right", True),  # cross-attention
    "splinter": ("right", True),  # no support for SDPA's masks
    "vit": ("right", True),
    "gpt_oss": ("right", True),  # sinks, with eager attention's masks
    "modernbert": ("right", True),  # a bidirectional window
    "llama4_text": ("right", True),  # chunks, which are declared like a window
    "kolibri1_1": ("right", True),  # reads the outputs of padding under a window
    "bloom": ("right", False),  # its own attention
    "gpt_neo": ("right", False),  # a table of attention classes
    "inkling2_text": ("refused", False),  # sinks that differ by token
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_an_architecture_is_right_or_refused(kind):
    if kind not in sweep.tiny_models.architectures():
        pytest.skip(f"this version of transformers has no {kind}")
    result = sweep.check(kind)
    assert (result.verdict, result.through_kernels > 0) == SAMPLE[kind], result.detail


def test_the_sweep_sees_a_wrong_mask(monkeypatch):
    right = kernels.api.attend
    monkeypatch.setattr(kernels.api, "attend", lambda call: right(call._replace(causal=False)))
    result = sweep.check("llama")
    assert result.verdict == "wrong" and "error" in result.detail
