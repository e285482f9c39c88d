"""Plain PyTorch versions of the operators, in fp32: they serve CPU tensors and judge the kernels."""
