"""Sol-Attn: block summaries and routing, then one attention kernel for each GPU family."""
