"""Drawing an MLA case's tensors."""

import torch

from kcli.api import Inputs
from kcli.plugins.paged.decode.case import sequence_lengths
from kcli.plugins.paged.decode.inputs import draw_tensors, laid_out, quantised, spoil_pages
from kcli.plugins.paged.mla.case import Case


def inputs(case: Case, device: torch.device) -> Inputs:
    decoding = case.as_decoding
    tensors = draw_tensors(decoding, sequence_lengths(decoding).to(device))
    q, latent, rotary = tensors["q"], tensors.pop("k_cache"), tensors.pop("v_cache")
    tensors["q"] = torch.cat([q, torch.randn_like(q[..., :1].expand(*q.shape[:-1], case.rotary_dim))], -1)
    tensors["kv_cache"] = torch.cat([latent, rotary[..., : case.rotary_dim]], -1)[:, 0].clone()
    options: Inputs = {"scale": decoding.scale, "latent_dim": case.latent_dim, "return_lse": case.return_lse}
    if case.kv_dtype:
        tensors["kv_cache"], options["kv_scale"] = quantised(tensors["kv_cache"], case.kv_dtype, "k")
    if case.bad_pages:
        spoil_pages(tensors["block_tables"], len(latent))
    if case.out:
        tensors["out"] = torch.zeros_like(q)
    return options | laid_out(tensors, case.layout)
