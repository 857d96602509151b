"""Drawing the tensors of a batch that shares a prefix."""

import torch

from kcli.api import Inputs
from kcli.plugins.paged.decode import case as decode
from kcli.plugins.paged.decode.inputs import draw_tensors, laid_out
from kcli.plugins.paged.prefix.case import Case


def inputs(case: Case, device: torch.device) -> Inputs:
    """The prefix is drawn as one more sequence, and then put in front of the others."""
    suffix_lens = decode.sequence_lengths(case.suffixes)
    lengths = torch.cat([torch.tensor([case.prefix_len]), suffix_lens]).to(device)
    drawn = draw_tensors(case.unshared, lengths)
    prefix, suffixes = drawn["block_tables"].split([1, case.batch])
    prefix_pages = case.prefix_len // case.page_size
    table = torch.cat([prefix[:, :prefix_pages].expand(case.batch, -1), suffixes], dim=1)
    tensors = drawn | {
        "q": drawn["q"][1:].clone(),
        "seq_lens": drawn["seq_lens"][1:] + case.prefix_len,
        "block_tables": table[:, : prefix.shape[1]].contiguous(),
    }
    options = {"prefix_len": case.prefix_len, "scale": case.scale, "return_lse": case.return_lse}
    return laid_out(tensors, case.layout) | options
