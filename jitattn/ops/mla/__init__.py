"""Multi-head latent attention: dense decode, sparse decode and sparse prefill."""
