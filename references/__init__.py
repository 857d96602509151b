"""Each kernel's mathematics in plain PyTorch: any device, any floating dtype, no regard for speed."""

from kcli.references.decode import paged_decode
from kcli.references.mta import multi_token_attention

__all__ = ["multi_token_attention", "paged_decode"]
