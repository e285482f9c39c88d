"""`jitattn tune`: measuring the candidate configs on this host's GPU, and recording the winners."""
