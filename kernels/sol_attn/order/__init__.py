"""Content order: a basis for each head, each key's features in it, and a launch for each level of halving."""
