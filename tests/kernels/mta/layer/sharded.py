"""For torchrun: a module that FSDP2 sharded on the meta device starts as an unsharded one does."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from kcli.kernels import MTAAttention, MultiTokenAttention

mesh = init_device_mesh("cpu", (2,))
# Neither count divides among the ranks.
for build in (lambda: MTAAttention(3, 8, post_conv_size=(2, 3)), lambda: MultiTokenAttention(3, 3, 3)):
    with torch.device("meta"):
        module = build()
    fully_shard(module, mesh=mesh).to_empty(device="cpu")
    for weight in module.parameters():
        weight.detach().fill_(torch.nan)
    module.reset_parameters()
    for name, wanted in build().named_parameters():
        whole = module.get_parameter(name).full_tensor()
        is_random = name in ("weight", "gate.weight", "gate.bias")
        assert whole.abs().max() < 1 if is_random else torch.equal(whole, wanted), name
print("as unsharded")
dist.destroy_process_group()
