"""The host side of every kernel: argument checks, configs, launches, torch operations and autograd."""
