"""`jitattn selftest`: every operator against its reference, on this host's GPU, in a process for each."""
