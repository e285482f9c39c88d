# The kernels that the tests and the selftest of paged and varlen attention call, for a GPU host with no compiler:
#   jitattn warmup --shapes tests/ops/feature_kernels.yaml --arch sm90 --candidates
# Every width, format and dtype appears, but not every combination. features.py draws the tests' calls from here.
arch: sm90
kernels:
  - {op: paged_attention, dtype: [bf16, fp16], head_dim: [64, 128, 256]}
  - {op: paged_attention, dtype: bf16, head_dim: [8, 40, 120, 200]} # the same kernels

  - {op: paged_attention, dtype: bf16, head_dim: [72, 80, 96, 512]}
  - {op: paged_attention, dtype: fp16, head_dim: [136, 192]}
  - {op: paged_attention, dtype: bf16, head_dim: [112, 128, 256], softcap: true}
  - {op: paged_attention, dtype: fp16, head_dim: 64, softcap: true}

  - {op: paged_attention, dtype: bf16, head_dim: [72, 88, 112, 128, 256], kv_dtype: fp8}
  - {op: paged_attention, dtype: fp16, head_dim: [32, 64, 160], kv_dtype: fp8}
  - {op: paged_attention, dtype: bf16, head_dim: [128, 256], kv_dtype: fp8, softcap: true}
  - {op: paged_attention, dtype: fp16, head_dim: 512, kv_dtype: fp8, softcap: true}

  - {op: paged_attention, dtype: bf16, head_dim: 192, value_dim: 128, kv_dtype: [auto, fp8]}

  - {op: paged_attention, dtype: bf16, head_dim: 128, kv_dtype: [auto, fp8], batch_invariant: true}
  - {op: paged_attention, dtype: fp16, head_dim: 64, softcap: true, batch_invariant: true}

  - {op: paged_attention, dtype: bf16, head_dim: 128, kv_dtype: [auto, fp8], query_masks: true}
  - {op: paged_attention, dtype: bf16, head_dim: 128, batch_invariant: true, query_masks: true}

  - {op: varlen_attention, dtype: bf16, head_dim: 192, value_dim: 128, batch_invariant: [false, true]}
  - {op: varlen_attention, dtype: fp16, head_dim: 192, value_dim: 128, softcap: true}

  - {op: combine, dtype: bf16, out_dtype: bf16}
  - {op: store_kv_cache, dtype: bf16, kv_dtype: [auto, fp8]}
