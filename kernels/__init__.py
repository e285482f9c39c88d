"""CuTe DSL device code, a folder an operator. It knows nothing of caches or torch."""
