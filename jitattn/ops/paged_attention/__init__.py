"""Paged and varlen attention, and the front ends on them.

Both become one `Call`. engine.py turns an engine's metadata into one too, for `nn.Attention`.
"""
