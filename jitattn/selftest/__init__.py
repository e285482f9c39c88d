"""`jitattn selftest`: every operator against its reference, on this host's GPU.

Each operator runs in a process of its own, since a faulty kernel can hang or take the CUDA context along.
"""
