"""The fields of content order."""

BLOCK = 64  # Sol-Attn's, as are the limits
HEAD_DIMS = (128, 64)
MAX_TOKENS = 2**24
