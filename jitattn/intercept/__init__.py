"""The cache under every `cute.compile`. The program traces as ever; the traced IR is the key to the rest."""
