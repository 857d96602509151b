"""The plugins of the paged kernels."""
