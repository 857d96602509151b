"""Keeping a tensor's views usable after a kernel has written to it, outside no_grad.

Once a tensor that requires a gradient changes, autograd refuses every view of it that `unbind`, a loop or
no_grad made. That would end `for k, v in kv` at the second layer.
"""

import gc
from collections.abc import Sequence
from weakref import WeakValueDictionary

from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.utils.weak import WeakIdKeyDictionary

_known_views = WeakIdKeyDictionary()  # for each base, by their ids


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def keep_views_usable(written: Tensor, arguments: Sequence[Tensor]) -> None:
    """Call it before the write. It acts if one of the call's tensors is such a view."""
    base = base_of(written)
    given = [view for view in arguments if view._base is base]
    if all(_get_creation_meta(view) == CreationMeta.DEFAULT for view in given):
        return
    known = _known_views.setdefault(base, WeakValueDictionary())
    new = {id(view): view for view in given if id(view) not in known}
    # A tensor counts its views, but does not list them. The search takes milliseconds, so it must be rare.
    if base._use_count() > 1 + len(known) + len(new):  # type: ignore[attr-defined]
        tensors = (found for found in gc.get_referrers(Tensor) if type(found) is Tensor)
        new = {id(view): view for view in tensors if view._base is base and id(view) not in known} | new
    for view in new.values():
        _make_ordinary(view)
    known.update(new)


def _make_ordinary(view: Tensor) -> None:
    """As if it had been made by indexing."""
    if view.output_nr and _is_refused(view):
        return
    _set_creation_meta(view, CreationMeta.DEFAULT)
    if view.output_nr:  # only a node's first output can follow its base; this gives it a node of its own
        with _unsafe_preserve_version_counter(view):
            view.copy_(view)


def _is_refused(view: Tensor) -> bool:
    """Already, for an earlier change."""
    try:
        return view.grad_fn is None
    except RuntimeError:
        return True
