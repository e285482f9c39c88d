"""`jitattn bench`: each operator's speed on this GPU, beside the peers that are installed."""
