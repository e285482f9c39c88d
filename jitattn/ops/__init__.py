"""The built-in operators, a folder each. Planning imports only their `config.py`, which needs no torch.

api.py         the public function, which hands a `Call` to the operator's dispatcher
call.py        the one declaration of a call, from which its custom op and its memo of plans follow
checks.py      what refuses a wrong call, and the shapes of a right one's outputs
plan.py        the buffers and launches of a call, with each launcher's arguments by name
reference.py   plain PyTorch in fp32: it serves CPU tensors and judges the kernels
dispatcher.py  those four, put together; it is imported only once torch is
config.py      the fields of a key, the candidate configs, and the variants that each needs
"""
