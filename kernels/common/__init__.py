"""What every kernel shares: argument checks, launch guards and the online softmax."""
