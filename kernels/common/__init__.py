"""Device code that the operators share: instructions, fragments, softmax and epilogues."""
