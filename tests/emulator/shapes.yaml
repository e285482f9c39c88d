arch: sm100@sm90
kernels: [{op: products}, {op: paired}]
