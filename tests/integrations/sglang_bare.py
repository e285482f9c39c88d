"""The `sglang` command on a GPU without the packages that are compiled for SGLang's own release of torch.

SGLang's PyTorch, Triton and JIT forms take their place. Each of its processes imports this module first.
"""

# ruff: noqa: E402
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # PYTHONSAFEPATH leaves it out

from stand_ins import StandIn

sys.meta_path[:0] = map(StandIn, ["sgl_kernel", "sgl_fa3", "flashinfer", "deep_gemm"])
os.environ.update(
    SGLANG_ENABLE_JIT_DEEPGEMM="0",
    SGLANG_FORCE_FUSED_OP_BACKEND="torch",
    SGLANG_FP8_PAGED_MQA_LOGITS_TORCH="1",
    SGLANG_IS_FLASHINFER_AVAILABLE="0",
    SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1",
    SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND="python",
)

import sgl_kernel
import torch
from sglang.kernels.ops.attention.merge_state import merge_state_triton
from sglang.kernels.ops.moe.fused_moe_triton_kernels import moe_sum_reduce_triton
from sglang.kernels.ops.moe.moe_align import moe_align_block_size

sgl_kernel.merge_state_v2 = merge_state_triton
sgl_kernel.moe_align_block_size = lambda *arguments: moe_align_block_size(*arguments[:8])
sgl_kernel.moe_sum_reduce = moe_sum_reduce_triton
sgl_kernel.weak_ref_tensor = lambda x: x.detach()

from sglang.cli.main import main
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Experts
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.model_executor.model_runner_components import capture_state


def rotate_in_place(self, positions, q, k, *more, rotate=RotaryEmbedding.forward_native, **options):
    """Llama 4 counts on this, which only the CUDA form does."""
    return tuple(map(torch.Tensor.copy_, (q, k), rotate(self, positions, q, k, *more, **options)))


def best_slots(score, lengths, page_table_size_1, cu_seqlens_q, topk, row_starts):
    """The slots of each query's `topk` best keys, and then -1."""
    positions = DSATopKBackend.TORCH.topk_func(score, lengths, topk, row_starts).long()
    requests = torch.bucketize(torch.arange(len(score), device=score.device), cu_seqlens_q[1:-1], right=True)
    return page_table_size_1[requests[:, None], positions].masked_fill(positions < 0, -1)


sgl_kernel.fast_topk_transform_fused = best_slots
RotaryEmbedding.forward_native = rotate_in_place
Experts.forward_native = Experts.forward_cuda  # which is Triton's: no graph can record PyTorch's form
capture_state._probe_flashinfer_norm_cluster_size = lambda: None

if __name__ == "__main__":
    sys.argv += ["--sampling-backend", "pytorch", "--mm-attention-backend", "sdpa"]
    sys.argv += ["--moe-runner-backend", "triton", "--grammar-backend", "none"]
    sys.argv += ["--linear-attn-prefill-backend", "triton", "--linear-attn-decode-backend", "triton"]
    sys.argv += ["--disable-flashinfer-autotune", "--model-type", "llm"]
    main()
