"""The step of Euclidean, or *free*, weights. SGD and Adam leave it to `torch.optim`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import HALF_TYPES, backend
from geobis.kernels.matrices import Matrices, is_gapless, is_wrapper
from geobis.layout import is_sharded, local_part
from geobis.optim.inputs import StepInputs
from geobis.optim.masters import drop_master
from geobis.optim.tensors import is_regular
from geobis.optim.weights import State, Weight


class FreeBucket:
    """Free weights of one type, as lists of tensors that a rule's `step_free` changes in place.

    During that call it has these, with one entry for each weight:

    Attributes:
        weights: The weights, or the masters of half-precision ones. Of a shard, this process's
            part.
        gradients: Of the same type. They are dense, unless the rule `takes_sparse`.
        states: The weights' states. `state` and `step_counts` fill them.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._members = weights
        self.parameters = [weight.parameter for weight in weights]
        self._is_half = self.parameters[0].dtype in HALF_TYPES
        self._is_usual = _is_usual(self.parameters[0])
        self.is_first_step = True
        #: Whether PyTorch's fused steps can take these tensors.
        self.fused = False
        self._laid_out: set[str] = set()

    def step(self, inputs: StepInputs) -> dict[str, float]:
        """Gather, take the rule's step, and write back."""
        self.inputs = inputs
        self.lr = inputs.rate_of(self._members[0])
        self.states = [inputs.states[parameter] for parameter in self.parameters]
        rule = inputs.rules[self._members[0].group]
        gradients = [inputs.gradients[parameter] for parameter in self.parameters]
        if not (self._is_usual or rule.takes_sparse):
            gradients = [each.to_dense() if each.is_sparse else each for each in gradients]
        self._gather(gradients)
        rule.step_free(self)
        self._scatter()
        self.is_first_step = False
        # The user may free these before the next step.
        del self.inputs, self.states, self.wholes, self.weights, self.gradients
        return {}

    def state(self, name: str) -> list[Tensor]:
        """Each weight's tensor for the slot of this name, which is made if it is missing."""
        if name not in self._laid_out:
            for member, whole, state in zip(self._members, self.wholes, self.states, strict=True):
                _lay_out(member, whole, state, name)
            self._laid_out.add(name)
        tensors = [state[name] for state in self.states]
        return tensors if self._is_usual else [local_part(tensor) for tensor in tensors]

    def step_counts(self) -> list[Tensor]:
        """Each weight's count of steps, as the tensor that `torch.optim` keeps and advances."""
        if self.is_first_step:
            for weight, state in zip(self.weights, self.states, strict=True):
                count = state.get("step", 0)
                state["step"] = torch.as_tensor(count, dtype=torch.float32, device=weight.device)
        return [state["step"] for state in self.states]

    def own_rows(self, position: int, numbers: Tensor) -> Tensor:
        """Of a number for each row of one weight: those for the rows that this process holds."""
        whole: Any = self.wholes[position]
        if not is_sharded(whole):
            return numbers
        from torch.distributed.tensor import Replicate, distribute_tensor

        placements = [p if getattr(p, "dim", None) == 0 else Replicate() for p in whole.placements]
        spread = distribute_tensor(numbers, whole.device_mesh, placements, src_data_rank=None)
        return spread.to_local()

    def _gather(self, gradients: list[Tensor]) -> None:
        if self.is_first_step:
            for member, state in zip(self._members, self.states, strict=True):
                member.bring_along(state)
                if not self._is_half:
                    drop_master(member.parameter, state)

        #: As `weights`, but a sharded one is still a DTensor.
        self.wholes = self._masters(gradients) if self._is_half else self.parameters
        self.weights = self.wholes
        self.gradients = gradients
        if not self._is_usual:
            self.wholes = [whole.resolve_conj().resolve_neg() for whole in self.wholes]
            self.weights = [local_part(whole) for whole in self.wholes]
            self.gradients = [local_part(each).to(self.weights[0].dtype) for each in gradients]
        elif self._is_half:
            self.gradients = [torch.empty_like(master) for master in self.weights]
            torch._foreach_copy_(self.gradients, gradients)

        if self.is_first_step or not self._is_usual:
            self.fused = all(map(_can_fuse, self.weights, self.gradients))

    def _scatter(self) -> None:
        if not self._is_usual:
            stepped = zip(self.parameters, self.wholes, self.gradients, strict=True)
            for parameter, whole, gradient in stepped:
                if self._is_half and gradient.is_sparse:
                    entries = tuple(gradient.indices())
                    parameter[entries] = whole[entries].to(parameter.dtype)
                elif whole is not parameter:
                    parameter.copy_(whole)
        elif self._is_half:
            torch._foreach_copy_(self.parameters, self.weights)
        torch.autograd.graph.increment_version(self.parameters)

    def _masters(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The masters, with whatever other code has written to their weights."""
        if not (self._is_usual and self._adopt_writes()):
            for parameter, state, gradient in zip(
                self.parameters, self.states, gradients, strict=True
            ):
                state["master"] = _fitting_master(parameter, state, gradient)
            if self._is_usual and self.inputs.rehearses:
                self._adopt_writes()
        return [state["master"] for state in self.states]

    def _adopt_writes(self) -> bool:
        """Do that in a launch for each size, if all masters exist and lie as their weights do."""
        masters: dict[int, list[Tensor]] = defaultdict(list)
        halves: dict[int, list[Tensor]] = defaultdict(list)
        for half, state in zip(self.parameters, self.states, strict=True):
            if "master" not in state or state["master"].stride() != half.stride():
                return False
            size = half.numel()
            masters[size].append(state["master"].as_strided([size], [1]))
            halves[size].append(half.as_strided([size], [1]))
        kernels = backend(self.parameters[0])
        for size in masters:
            shape = len(masters[size]), 1, size
            kernels.adopt(Matrices(masters[size], shape), Matrices(halves[size], shape))
        return True


def free_buckets(weights: Sequence[Weight]) -> list[FreeBucket]:
    """Buckets for free weights that have one rate."""
    by_kind: dict[object, list[Weight]] = defaultdict(list)
    for weight in weights:
        parameter = weight.parameter
        by_kind[parameter.dtype, parameter.device, _is_usual(parameter)].append(weight)
    return [FreeBucket(like) for like in by_kind.values()]


def _is_usual(parameter: Any) -> bool:
    """Whether operations on lists of tensors can take it and its gradient as they are."""
    if not is_regular(parameter) or is_wrapper(parameter):
        return False
    if parameter.is_neg() or parameter.is_conj() or parameter.stride() != parameter.grad.stride():
        return False
    return parameter.dtype not in HALF_TYPES or (parameter.numel() > 0 and is_gapless(parameter))


def _can_fuse(weight: Tensor, gradient: Tensor) -> bool:
    """A fused step walks through memory, so all its operands must be laid out alike."""
    if weight.device.type not in ("cpu", "cuda") or not weight.is_floating_point():
        return False
    if is_wrapper(weight) or gradient.is_sparse:
        return False
    return weight.stride() == gradient.stride() and is_gapless(weight)


def _lay_out(member: Weight, whole: Tensor, state: State, name: str) -> None:
    slot = member.slots[name]
    if slot.free_shape:
        if name not in state:
            tensor = torch.empty(member.shapes[name], dtype=whole.dtype, device=whole.device)
            state[name] = slot.fill_(tensor)
    elif name not in state:
        state[name] = torch.full_like(whole, slot.start)
    elif local_part(state[name]).stride() != local_part(whole).stride():
        # A loaded state may come from a model that was stored otherwise.
        state[name] = torch.empty_like(whole).copy_(state[name])


def _fitting_master(parameter: Tensor, state: State, gradient: Tensor) -> Tensor:
    """The master, with the weight's own entry wherever its entry does not round to that."""
    master = state.get("master", parameter).float()
    if master.stride() != parameter.stride() and is_gapless(parameter):
        master = torch.empty_like(parameter, dtype=master.dtype).copy_(master)
    # It is changed in place, since a CUDA graph may hold its address.
    if not gradient.is_sparse:
        return master.copy_(_fitting(master, parameter))
    # A sparse step reads no other entries than its gradient's.
    entries = tuple(gradient.indices())
    return master.index_put_(entries, _fitting(master[entries], parameter[entries]))


def _fitting(exact: Tensor, rounded: Tensor) -> Tensor:
    return torch.where(exact.to(rounded.dtype) == rounded, exact, rounded)
