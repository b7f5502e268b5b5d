"""What a backend offers. It knows no optimizer, no default and no option.

A *generator* is the skew matrix VXᴴ − XVᴴ of some vectors V at the points X. `scales` and `sizes`
have a number for each row, and so the shape (count, rows). A *flat index* numbers the rows, or the
blocks, of all the matrices consecutively.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import AllReduce, CellStep, Direction, RowSpace, RowStep


class Backend(Protocol):
    """The modules `reference`, `cpu` and `gpu` each satisfy this."""

    #: Whether the host should avoid waiting for its results.
    ASYNCHRONOUS: bool

    def peaks(self, tensors: Sequence[Tensor]) -> Tensor:
        """The largest magnitude in each of some plain, like tensors.

        The result is not finite for a tensor that holds a NaN or an infinity.
        """

    def row_sizes(self, matrices: Tensor) -> Tensor:
        """The root mean square of each row, without overflow."""

    def row_products(self, left: Matrices, right: Matrices) -> Tensor:
        """The real inner product of each pair of matching rows, in the device's widest type."""

    def combine(
        self,
        targets: Matrices,
        keep: Tensor,
        sources: Matrices | None = None,
        gain: Tensor | None = None,
        healthy: Tensor | None = None,
    ) -> None:
        """targets ← keep·targets + gain·sources, with a number for each row or matrix.

        If the flag `healthy` is false, nothing changes.
        """

    def transpose(self, sources: Matrices, targets: Matrices) -> None:
        """Write each source, transposed, to its target."""

    def adopt(self, masters: Matrices, halves: Matrices) -> Tensor:
        """Copy an entry from `halves` to `masters` wherever the master does not round to it.

        `masters` are the float32 copies of the half-precision weights `halves`. Returns some flags
        for each matrix. At least one of them is set if that matrix has changed.
        """

    def mix(
        self, direction: Direction, points: Matrices | None = None, along: Tensor | None = None
    ) -> Matrices:
        """Update the momentum in place, and return what is followed. That may alias an input.

        With `points`, `along` times each row or matrix of `points` is first subtracted from the
        gradient, and the result is in new memory.
        """

    def probe_generators(
        self,
        points: Matrices,
        vectors: Matrices,
        probes: Tensor,
        over_rows: AllReduce | None = None,
        over_columns: AllReduce | None = None,
    ) -> Tensor:
        """Each generator row's root mean square product with the rows of `probes`.

        The probes are real, each is contiguous, and their number is a multiple of four. On shards,
        `over_rows` adds up Xᴴz and Vᴴz, of shape (count, 2, probes, columns), and `over_columns`
        adds up the products, of shape (count, rows, probes).
        """

    def turn_cells(self, step: CellStep) -> None:
        """For each cell, compute the products of its rows, solve for its rotation, and apply it."""

    def sign_cells(self, vectors: Tensor, order: Tensor, cell_count: int) -> None:
        """Replace each cell's rows, cut as in a `CellStep`, by their matrix sign."""

    def mix_in_frame(self, space: RowSpace, points: Matrices, direction: Direction) -> Tensor:
        """Like `mix`, but on the gradient's coordinates and the momentum's tangent part.

        The result is in new memory.
        """

    def frame_sizes(self, space: RowSpace, points: Matrices, gradient: Matrices) -> Tensor:
        """The root mean square of each gradient row's coordinates."""

    def move_rows(self, step: RowStep) -> None:
        """Step every row of some tables, with little memory beyond them."""

    def pair_scores(self, product: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
        """The norm of each Givens block, of shape (count, pairs), from the products VXᴴ."""

    def proxy_scores(self, sizes: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
        """The block norms to expect if rows of these sizes pointed in random directions."""

    def pair_products(
        self, vectors: Tensor, point: Tensor, first: Tensor, second: Tensor
    ) -> Tensor:
        """The generator's entries for these pairs of rows."""

    def rotate_pairs(self, point: Tensor, first: Tensor, second: Tensor, angles: Tensor) -> None:
        """Turn row `first` towards row `second` by each angle, in place and in a fixed order."""

    def random_bits(self, key: int, count: int, like: Tensor) -> Tensor:
        """`count` uniform integers below 2⁵³, each a function of `key` and its position alone."""

    def random_orders(
        self, keys: Sequence[int], count: int, rows: int, like: Tensor, turn: Tensor | None = None
    ) -> Tensor:
        """For each key in turn, `count` uniform permutations of `rows` rows.

        `turn` is a number on the device. The first `turn`·`count` permutations are skipped.
        """

    def water_level(self, scores: Tensor, budget: int, floor: float) -> tuple[Tensor, Tensor]:
        """For each row of scores, the level and floor at which `fill` sums to the budget."""

    def draw_independently(
        self, scores: Tensor, level: Tensor, floor: Tensor, key: int, expected: int | None = None
    ) -> Tensor:
        """Flat indices of the blocks whose own uniform number falls below their probability.

        If `expected`, the expected number of drawn blocks, is given, the list may be padded with
        −1.
        """

    def advance_states(self, tape: Tensor, weights: Tensor, bias: Tensor, signed: bool) -> None:
        """Take an RNN through time. `tape[t]` has each sequence's state, and then its input.

        The first state and the inputs are given. Each next state is the activation of
        `tape[t] @ weights.T`: modReLU if `signed`, and otherwise ReLU.
        """

    def retrace_states(
        self, tape: Tensor, recurrent: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of what entered each activation, and of the bias.

        `upstream` has the loss's own gradients for as many of the final states as it is long.
        """
