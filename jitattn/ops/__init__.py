"""The built-in operators, a folder each. Planning imports only their `config.py`, which needs no torch.

api.py        the public function: it calls `launch`, or `custom_op` while torch traces
custom_op.py  the `torch.library` op, which calls `launch` at run time
launch.py     checks the arguments, then launches the kernels, or calls `reference`
config.py     the fields of a call, the candidate configs, and the variants that each needs
reference.py  plain PyTorch in fp32: it serves CPU tensors and judges the kernels
"""
