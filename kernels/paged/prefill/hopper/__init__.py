"""The prefill kernel for Hopper, in Gluon."""
