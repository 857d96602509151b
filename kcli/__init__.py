"""Triton attention kernels (`kcli.kernels`), their references (`kcli.references`) and the toolkit.

Nothing is imported here, so that `kcli --help` starts without torch.
"""
