# What a video diffusion service calls. Build it anywhere with: jitattn warmup --shapes examples/shapes.yaml
arch: [sm90, sm100, sm120]
kernels:
  - op: sol_attn
    batch: [1, 2]
    tokens: {min: 4096, max: 131072}
    heads: [12, 40]
    splits: [1, 4]
    dtype: bf16
  - op: combine
    dtype: fp32 # of the partials
    out_dtype: bf16
