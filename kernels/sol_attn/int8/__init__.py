"""Sol-Attn with 8-bit scores. Weights and values stay in 16 bits.

`channels` and `quantize` round Q and K into `records`. `pairs` then divides the exact blocks by how much that
would disturb their scores. Each attention kernel takes the means and the blocks that must stay unrounded in
the steps of its 16-bit kernel, and then the rounded ones in a second loop, into the same softmax.
"""
