"""A convolution's kernel that refuses writes, which would otherwise be lost without a word."""

from typing import Any

import torch
from torch import Tensor

from geobis.numerics.refusals import is_recording

_REFUSAL = (
    "The weight of an orthogonal convolution is built from its factors, so writing to it would "
    "change nothing. Leave this layer out of your initialisation, or call its reset_parameters()."
)


def read_only(kernel: Tensor) -> Tensor:
    """The same tensor, guarded. A recorded program, or a transform, gets it as it is."""
    if is_recording() or type(kernel) is not Tensor or kernel.is_inference():
        return kernel
    if torch.func.debug_unwrap(kernel) is not kernel:
        return kernel
    return kernel.as_subclass(_ReadOnly)


class _ReadOnly(Tensor):
    """Its views are read-only too. Whatever else is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_REFUSAL)
        guarded = [each for each in (*args, *kwargs.values()) if isinstance(each, cls)]
        with torch._C.DisableTorchFunctionSubclass():
            versions = [each._version for each in guarded]
            result = function(*args, **kwargs)
            if versions != [each._version for each in guarded]:
                raise RuntimeError(_REFUSAL)
            is_view = type(result) is Tensor and any(
                result.untyped_storage() is each.untyped_storage() for each in guarded
            )
            return result.as_subclass(cls) if is_view else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A stored kernel opens with no geobis, and is no longer the layer's.
        return self.detach().clone().__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))
