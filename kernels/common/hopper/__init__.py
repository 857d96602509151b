"""What the Gluon kernels for Hopper share."""
