arch: [sm90]
kernels:
  - op: scale
    dtype: [fp32, bf16]
