"""What the orthogonal convolutions share: their factors, and the kernel that those make."""

import math
import warnings
from contextlib import nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from geobis.constraints.functions import project_
from geobis.kernels import is_accelerated
from geobis.kernels.precision import full_precision
from geobis.kernels.transfers import Download
from geobis.layout import is_sharded
from geobis.nn.axes import Axis, Sizes, for_each_axis, paddings_of, whole
from geobis.nn.certificate import ADVICE, Checked, correction, correction_on_device, spoilt_flag
from geobis.nn.factors import build_kernel, factor_shapes, undo_delays_
from geobis.nn.read_only import read_only
from geobis.numerics.refusals import is_recording


class FactoredConvolution(nn.Module):
    """Each parameter in `factor_names` is a batch of orthogonal matrices."""

    dimensions: ClassVar[int]
    transposed: ClassVar[bool] = False
    _training_passes = 0
    _watched: Download | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = "same",
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "circular",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = whole("in_channels", in_channels)
        self.out_channels = whole("out_channels", out_channels)
        self.groups = whole("groups", groups)
        self.kernel_size = for_each_axis("kernel_size", kernel_size, self.dimensions)
        self.stride = for_each_axis("stride", stride, self.dimensions)
        self.dilation = for_each_axis("dilation", dilation, self.dimensions)
        self.padding = padding
        self.padding_mode = padding_mode
        self._paddings = paddings_of(self._axes, padding, padding_mode)
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"dtype={dtype} is not valid. Give a real floating-point type.")

        shapes = factor_shapes(*self._channels_of_a_group(), self.groups, self._axes)
        self.factor_names = list(shapes)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        offsets = nn.Parameter(torch.empty(self.out_channels, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", offsets if bias else None)
        self._kept: tuple[list[Tensor], Tensor] | None = None
        self.reset_parameters()

    @property
    def _axes(self) -> list[Axis]:
        sizes = zip(self.kernel_size, self.stride, self.dilation, strict=True)
        return [Axis(*each) for each in sizes]

    def _channels_of_a_group(self) -> tuple[int, int]:
        """Those on the fine grid and on the strided one, or a `ValueError` if none can serve."""
        names = ["in_channels", "out_channels"][:: -1 if self.transposed else 1]
        fine, strided = (getattr(self, name) for name in names)
        if fine % self.groups or strided % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide in_channels={self.in_channels} and "
                f"out_channels={self.out_channels}."
            )
        taps = math.prod(axis.window for axis in self._axes)
        if taps < math.prod(self.stride) and strided > taps * fine:
            raise ValueError(
                f"With kernel_size={self.kernel_size} and dilation={self.dilation}, "
                f"stride={self.stride} skips some pixels, and no orthogonal convolution has "
                f"{names[1]}={strided}. Give at most {taps * fine}; or a kernel no smaller than "
                "the stride, and a dilation that has no factor in common with it."
            )
        return fine // self.groups, strided // self.groups

    def _factors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.factor_names}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start as a random orthogonal map of the window at the kernel's centre."""
        for name, factor in self._factors().items():
            if not factor.is_meta:
                whole = torch.empty(factor.shape, dtype=factor.dtype, device=factor.device)
                project_(whole.normal_(), shape=tuple(whole.shape))
                if name == "projectors":
                    undo_delays_(whole, self._axes)
                factor.copy_(_placed_like(factor, whole))
        if self.bias is not None:
            self.bias.zero_()

    @property
    def weight(self) -> Tensor:
        """The kernel, as the plain layer holds it. It is built from the factors, and read-only."""
        return read_only(self._built(certified=not self._is_being_trained()))

    def _is_being_trained(self) -> bool:
        """Whether this is a pass in training mode, on the layer's own factors, that is not kept."""
        if not self.training or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return False
        own = all(isinstance(factor, nn.Parameter) for factor in self._factors().values())
        return own and not torch._C._are_functorch_transforms_active()

    def _built(self, certified: bool) -> Tensor:
        given = self._factors()
        kind = given["mixer"].device.type
        dtype = given["mixer"].dtype
        precise = torch.promote_types(dtype, torch.float32)
        exactly = full_precision() if certified and not is_recording() else nullcontext()
        with nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False), exactly:
            factors = {name: factor.to(precise) for name, factor in given.items()}
            if certified and not is_sharded(given["mixer"]):
                factors = {
                    name: factors[name] - self._correction(name).to(precise) for name in given
                }
            return build_kernel(factors, self._axes).to(dtype)

    def _correction(self, name: str) -> Tensor:
        layer = f"{type(self).__name__}({self.in_channels}, {self.out_channels})"
        factor = getattr(self, name)
        if type(factor) is not nn.Parameter or is_recording() or not is_accelerated(factor):
            return correction(factor, layer, name)
        checked: dict[str, Checked] = vars(self).setdefault("_checked", {})
        return correction_on_device(factor, layer, name, checked)

    def _kernel(self) -> Tensor:
        """The kernel for a forward pass. Evaluation keeps it until a factor changes."""
        factors = list(self._factors().values())
        learning = torch.is_grad_enabled() and any(factor.requires_grad for factor in factors)
        if learning and self._is_being_trained():
            if not is_recording():
                self._watch(factors)
            return self._built(certified=False)
        if learning or is_recording() or torch._C._are_functorch_transforms_active():
            return self._built(certified=True)
        if any(type(factor) is not nn.Parameter or factor.is_meta for factor in factors):
            return self._built(certified=True)
        # Values are compared, since a write through `.data` leaves no other trace. On a GPU that
        # would make the host wait.
        if is_accelerated(factors[0]):
            return self._built(certified=True)
        if self._kept is None or not all(map(_same, factors, self._kept[0])):
            with torch.inference_mode(False), torch.no_grad():
                self._kept = [factor.clone() for factor in factors], self._built(certified=True)
        return self._kept[1]

    def _watch(self, factors: list[Tensor]) -> None:
        """Check the 1st, 2nd, 4th, 8th… pass of training. To check each would cost a third more."""
        self._training_passes += 1
        watched = self._watched
        self._watched = None
        if self._training_passes.bit_count() == 1 and not factors[0].is_meta:
            fresh = Download(torch.stack(list(map(spoilt_flag, factors))))
            if is_accelerated(factors[0]):
                # It is read in the next pass.
                self._watched = fresh
            else:
                watched = fresh
        if watched and any(watched.read()):
            warnings.warn(f"{self} is no longer orthogonal. {ADVICE}", RuntimeWarning, stacklevel=1)

    def train(self, mode: bool = True) -> Self:
        """As for any module. Entering evaluation raises if a factor has left its manifold."""
        vars(self).pop("_checked", None)
        for name in () if mode else self.factor_names:
            self._correction(name)
        self._kept = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None, "_checked": {}, "_watched": None}

    @torch.no_grad()
    def _filled(self, kind: Any, **arguments: Any) -> nn.Module:
        """A plain convolution with this layer's kernel and bias."""
        if any(map(is_sharded, self._factors().values())):
            raise RuntimeError("export() needs whole factors. Load them into an unsharded layer.")
        kernel = self._built(certified=True)
        shared = ("in_channels", "out_channels", "kernel_size", "stride", "dilation", "groups")
        arguments |= {name: getattr(self, name) for name in shared}
        plain = nn.utils.skip_init(
            kind, bias=self.bias is not None, device=kernel.device, dtype=kernel.dtype, **arguments
        )
        plain.weight.copy_(kernel)
        if self.bias is not None:
            plain.bias.copy_(self.bias)
        return plain

    def extra_repr(self) -> str:
        usual = {"padding": "same", "dilation": (1,) * self.dimensions, "groups": 1}
        given = {name: getattr(self, name) for name in ("kernel_size", "stride", *usual)}
        given |= {"padding_mode": self.padding_mode} | (
            {} if self.bias is not None else {"bias": False}
        )
        shown = (f"{name}={value!r}" for name, value in given.items() if value != usual.get(name))
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


def _placed_like(factor: Any, whole: Tensor) -> Tensor:
    if not is_sharded(factor):
        return whole
    from torch.distributed.tensor import distribute_tensor

    # From the first process, since the others may have other seeds.
    return distribute_tensor(whole, factor.device_mesh, factor.placements)


def _same(factor: Tensor, kept: Tensor) -> bool:
    return (factor.dtype, factor.device) == (kept.dtype, kept.device) and factor.equal(kept)
