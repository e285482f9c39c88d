"""Content order: a permutation of each head's tokens that puts like keys in one block of Sol-Attn."""
