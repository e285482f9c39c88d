# Every variant of every built-in operator: a cache built from this never misses on these architectures.
arch: [sm90, sm100, sm120]
kernels:
  - {op: sol_attn, dtype: [bf16, fp16], head_dim: [128, 64], precision: [16bit, int8]}
  - {op: sol_attn_order, dtype: [bf16, fp16], head_dim: [128, 64]}
  - {op: combine}
  - {op: mla_decode, dtype: [bf16, fp16, fp8]}
  - {op: mla_sparse_decode, head_dim: [576, 512], kv_format: [auto, V41, V41_FP4, V32_NO_ROPE, NVFP4]}
  - {op: mla_sparse_prefill, head_dim: [576, 512]}
  - op: paged_attention
    dtype: [bf16, fp16]
    head_dim: [64, 96, 128, 192, 256, 512] # each serves the narrower heads too
    kv_dtype: [auto, fp8]
    softcap: [false, true]
    batch_invariant: [false, true]
    query_masks: [false, true]
  - op: paged_attention # widths of Hopper's
    dtype: [bf16, fp16]
    head_dim: [72, 80]
    softcap: [false, true]
    query_masks: [false, true]
  - op: paged_attention # FP8 rows that are no multiple of 16 bytes have kernels of their own
    dtype: [bf16, fp16]
    head_dim: [56, 88, 120, 184, 248]
    kv_dtype: fp8
    softcap: [false, true]
    batch_invariant: [false, true]
    query_masks: [false, true]
  - op: paged_attention # varlen_attention shares these kernels, as it does those above
    dtype: [bf16, fp16]
    head_dim: 192
    value_dim: 128
    kv_dtype: [auto, fp8]
    softcap: [false, true]
    batch_invariant: [false, true]
    query_masks: [false, true]
  - {op: varlen_attention}
  - {op: store_kv_cache, dtype: [bf16, fp16], kv_dtype: [auto, fp8]}
