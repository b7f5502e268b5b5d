"""Small problems, and formulas that share no code with the library."""

import torch
from torch import nn

import geobis

SAMPLED = ["bernoulli", "uniform", "pivotal", "sampford", "dpp"]
PARTITIONS = ["partition", "weighted-partition", "matching"]
DESIGNS = ["dense", *SAMPLED, *PARTITIONS]
RETRACTIONS = ["cayley", "exp", "qr", "polar"]
# The options that a manifold cannot do without.
NEEDED = {"fixed-rank": {"rank": 2}}


def fit_for(optimizer, design):
    """Muon samples no blocks, and takes cells in their place."""
    unfit = optimizer is geobis.Muon and design in (*SAMPLED, "weighted-partition")
    return "partition" if unfit else design


def orthonormal(*shape, dtype=torch.float64):
    wide = shape[-2] < shape[-1]
    raw = torch.randn(shape, dtype=dtype)
    factor = torch.linalg.qr(raw.mT if wide else raw).Q
    return (factor.mT if wide else factor).contiguous()


def riemannian_gradient(point, gradient):
    if point.shape[-2] < point.shape[-1]:
        return riemannian_gradient(point.mT, gradient.mT).mT
    inner = point.mH @ gradient
    return gradient - point @ (inner + inner.mH) / 2


def orthogonality_error(matrix):
    matrix = matrix.detach().to(torch.complex128)
    gram = matrix @ matrix.mH if matrix.shape[-2] < matrix.shape[-1] else matrix.mH @ matrix
    return float((gram - torch.eye(gram.shape[-1])).abs().max())


def after(start, gradients, optimizer=geobis.SGD, **options):
    """The weight after one step on each of these gradients."""
    weight = nn.Parameter(start.clone())
    stepper = optimizer([weight], **options)
    for gradient in gradients:
        weight.grad = gradient.clone()
        stepper.step()
    return weight.detach()


def directions(start, gradient, draws, optimizer=geobis.SGD, lr=1e-9, **options):
    """First steps per unit of learning rate, for a batch of copies that draw independently."""
    copies = min(draws, {"dpp": 16, "sampford": 250}.get(options.get("design"), draws))
    starts, gradients = (
        part.expand(copies, *part.shape).contiguous() for part in (start, gradient)
    )
    settings = {"lr": lr, "shape": starts.shape, **options}
    ends = [
        after(starts, [gradients], optimizer, seed=n, **settings) for n in range(draws // copies)
    ]
    return (start - torch.cat(ends)) / lr


def assert_mean(samples, expected, slack=1e-5):
    """The mean is within five standard errors of the expected value, and those are small."""
    error = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected).abs() <= 5 * error + slack).all()
    assert error.norm() < 0.25 * torch.as_tensor(expected).norm()


class Network(nn.Module):
    """Square, tall and wide constrained layers, and a free one."""

    def __init__(self):
        super().__init__()
        self.square, self.tall, self.wide = nn.Linear(9, 9), nn.Linear(9, 14), nn.Linear(14, 5)
        self.head = nn.Linear(5, 1)

    def forward(self, inputs):
        return self.head(self.wide(self.tall(self.square(inputs).tanh()).tanh()))


PATTERNS = ["square.weight", "tall.weight", "wide.weight"]


def build(optimizer=geobis.Adam, dtype=torch.float32, manifold="orthogonal", **options):
    torch.manual_seed(1)
    model = Network().to(dtype)
    groups = geobis.param_groups(model, **{manifold: PATTERNS})
    momentum = {"momentum": 0.9} if optimizer is geobis.SGD else {}
    return model, optimizer(groups, **{"lr": 1e-2, **momentum, **options})


def batch(step, dtype=torch.float32):
    inputs = torch.randn(16, 9, generator=torch.Generator().manual_seed(step)).to(dtype)
    return inputs, inputs[:, :1] - inputs[:, 1:2]


def loss_at(model, step):
    inputs, targets = batch(step, next(model.parameters()).dtype)
    return (model(inputs) - targets).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
    return model


def assert_identical(left, right):
    """Nested containers of tensors and plain values are equal to the bit."""
    if isinstance(left, nn.Module | torch.optim.Optimizer):
        left, right = left.state_dict(), right.state_dict()
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        left, right = list(left.values()), [right[key] for key in left]
    if isinstance(left, list | tuple):
        for one, other in zip(left, right, strict=True):
            assert_identical(one, other)
    elif isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=0, atol=0)
    else:
        assert left == right


def normal_vector(point, manifold, side="input"):
    """A random vector that is orthogonal to every tangent vector at each of these points."""
    if manifold in ("sphere", "lorentz"):
        normal = point * torch.randn_like(point[..., :1])
        normal[..., 0] *= -1 if manifold == "lorentz" else 1
        return normal
    if manifold == "simplex":
        return torch.randn_like(point[..., :1]).expand_as(point)
    if manifold == "doubly-stochastic":
        return torch.randn_like(point[..., :1]) + torch.randn_like(point[..., :1, :])
    if manifold == "fixed-norm":
        return point * torch.randn_like(point[..., :1, :1])
    if manifold == "spd":
        return (square := torch.randn_like(point)) - square.mT
    if manifold == "fixed-rank":
        left, _, right = torch.linalg.svd(point)
        return left[..., 2:] @ torch.randn_like(point)[..., 2:, 2:] @ right[..., 2:, :]
    if manifold == "isospectral" and side == "both":
        left, values, right = torch.linalg.svd(point, full_matrices=False)
        return left * torch.randn_like(values)[..., None, :] @ right
    turned = side == "input" if manifold == "isospectral" else point.shape[-2] < point.shape[-1]
    point = point.mT if turned else point
    square = torch.randn_like(point.mH @ point)
    # A turn within the span moves no subspace either.
    normal = point @ (square if manifold == "grassmann" else square + square.mH)
    return normal.mT if turned else normal


def random_point(manifold, shape, dtype):
    noise = torch.randn(shape, dtype=dtype) / 4
    if manifold == "spd":
        noise = noise @ noise.mH + torch.eye(shape[-1]) / 2
    if manifold in ("simplex", "doubly-stochastic"):
        noise = noise.softmax(-1)
    return geobis.project_(noise, manifold, shape, **NEEDED.get(manifold, {}))


def run_with_normal_field(
    shape, optimizer, size, seed, steps=50, dtype=torch.float64, device="cpu", **options
):
    """The start and the end of a noisy run, with normal vectors added to its gradients."""
    torch.manual_seed(seed)
    manifold, side = options.get("manifold", "orthogonal"), options.get("side", "input")
    start = random_point(manifold, shape, dtype)
    weight, target = nn.Parameter(start.to(device, copy=True)), torch.randn_like(start)
    stepper = optimizer([weight], shape=shape, seed=seed, **options)
    for _ in range(steps):
        point = weight.detach().cpu()
        gradient = (point * target.abs() - target) / 8 + torch.randn_like(point) / 2
        # This keeps a hyperbolic row from running away to where 1e-8 is below rounding.
        gradient /= point.abs().max().clamp(min=1)
        weight.grad = (gradient + size * normal_vector(point, manifold, side)).to(device)
        stepper.step()
    return start, weight.detach().cpu()


def compile_kernels():
    """Take the steps that most tests take, which leaves their kernels in Numba's cache."""
    for dtype in (torch.float32, torch.float64):
        train(*build(dtype=dtype), range(1))
