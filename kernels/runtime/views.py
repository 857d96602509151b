"""Keeping a tensor's views usable after a kernel has written to it, outside no_grad.

Once a tensor that requires a gradient changes, autograd refuses every view of it that `unbind`, a loop or
no_grad made. That would end `for k, v in kv` at the second layer.
"""

import gc
from collections.abc import Sequence
from weakref import WeakValueDictionary

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kcli.kernels.runtime.compat import base_of, count_views, is_restricted_view, unrestrict_view

_known_views = WeakIdKeyDictionary()  # for each base, by their ids


def keep_views_usable(written: Tensor, arguments: Sequence[Tensor]) -> None:
    """Call it before the write. It acts only if one of the call's tensors is such a view."""
    base = base_of(written)
    given = [view for view in arguments if _is_view_of(base, view)]
    if not any(map(is_restricted_view, given)):
        return
    known = _known_views.setdefault(base, WeakValueDictionary())
    new = {id(view): view for view in given if id(view) not in known}
    # A tensor counts its views, but does not list them. The search takes milliseconds, so it must be rare.
    if count_views(base) > len(known) + len(new):
        tensors = (found for found in gc.get_referrers(Tensor) if type(found) is Tensor)
        new = {id(view): view for view in tensors if _is_view_of(base, view) and id(view) not in known} | new
    for view in new.values():
        if not (view.output_nr and _is_refused(view)):
            unrestrict_view(view)
    known.update(new)


def _is_view_of(base: Tensor, tensor: Tensor) -> bool:
    return tensor is not base and base_of(tensor) is base


def _is_refused(view: Tensor) -> bool:
    """Whether an earlier change has already made autograd refuse it."""
    try:
        return view.grad_fn is None
    except RuntimeError:
        return True
