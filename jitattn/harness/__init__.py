"""Checking and timing on this host's GPU: `selftest`, `bench` and `tune`.

They are three lists of sizes over the generators in problems/, and each runs its kernels through child.py.
"""
