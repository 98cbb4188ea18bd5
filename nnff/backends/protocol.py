"""The kernels that a backend implements, and what each computes."""

from typing import NamedTuple, Protocol

from torch import Tensor

from nnff.backends.tables import DeviceTables
from nnff.basis.layout import MomentLayout
from nnff.basis.polynomials import PolynomialGraph
from nnff.basis.sparse import CsrPattern
from nnff.basis.splines import Splines
from nnff.graph.atom_graph import AtomGraph
from nnff.graph.seeds import ElementSeeds, JacobianSeeds, Segments

TANGENT_LANE_COUNT = 32


class BackendLimits(NamedTuple):
    """The padding that a backend's kernels need, and the chunk sizes that suit them."""

    max_prediction_pairs: int  # in one forward and reverse pass
    max_gradient_pairs: int  # in one chunk with a seed for each atom
    max_jacobian_pairs: int  # in one chunk with seeds for each pair
    max_row_bytes: int  # of the Jacobian rows held at once
    max_tangent_bytes: int  # of the tiles of one `propagate_tangents`, if not just one
    channel_multiple: int = 1  # splines have a multiple of this many functions
    term_multiple: int = 1  # and the radial basis of this many


class PairTerms(NamedTuple):
    radial: Tensor  # (pair_count, 2, function_count) f and df/dr
    angular: Tensor  # (pair_count, 4, harmonic_count) Y and its gradient, 1/Å


class LayerTangents(NamedTuple):
    """What the derivative with respect to one dense layer z = W x + b is made of."""

    inputs: Tensor  # (center_count, input_count) x
    preactivation_gradients: Tensor  # (center_count, output_count) g = ∂E/∂z
    input_tangents: Tensor  # (seed_count, ≥ input_count) dx; more columns are ignored
    gradient_tangents: Tensor  # (seed_count, output_count) dg


class TangentBlocks(NamedTuple):
    """For each item, the blocks of consecutive tangents that it reads or adds to."""

    offsets: Tensor  # (item_count, block_count) the first tangent of each block
    sizes: tuple[int, ...]  # of each block


class Backend(Protocol):
    """An instance serves one device and dtype, and owns its constant tables.

    No kernel uploads anything after its first call, or waits for the device.
    """

    name: str
    limits: BackendLimits
    tables: DeviceTables
    allows_value_branches: bool  # reading a tensor costs no sync, and nothing is traced

    def compute_moments(
        self, graph: AtomGraph, splines: Splines, layout: MomentLayout
    ) -> Tensor:
        """Return (center_count, component_count) A[i, (n, m)] = Σ_j f_n(r) Y_m(u)."""

    def compute_pair_gradients(
        self,
        graph: AtomGraph,
        splines: Splines,
        layout: MomentLayout,
        moment_gradients: Tensor,
    ) -> Tensor:
        """Return (pair_count, 3) ∂E/∂pair_vector, given ∂E/∂A."""

    def scatter_forces(
        self, graph: AtomGraph, pair_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return forces (atom_count, 3) and ∂E/∂strain (atom_count, 6), in float64.

        `graph` is a whole batch. The two atoms of a pair share its strain derivative
        equally.
        """

    def evaluate_polynomials(
        self, polynomials: PolynomialGraph, *inputs: Tensor
    ) -> Tensor:
        """Evaluate for each row of one or two `inputs`, whose columns are joined."""

    def propagate_tangents(
        self,
        tangent_graph: PolynomialGraph,
        values: Tensor,
        sources: TangentBlocks,
        targets: TangentBlocks,
        tangents: Tensor,
    ) -> None:
        """For each item, add a linear map of its `sources` to its `targets`.

        `tangents` is (tile_count, tangent_count, TANGENT_LANE_COUNT), with a direction
        in each lane of each tile. The left indices of `tangent_graph` are columns of
        `values` (item_count, value_count). Items may share targets, but no target is
        a source.
        """

    def compute_pair_terms(
        self, graph: AtomGraph, splines: Splines, max_l: int
    ) -> PairTerms:
        """Return the radial and angular functions of each pair."""

    def compute_moment_tangents(
        self,
        graph: AtomGraph,
        pair_terms: PairTerms,
        layout: MomentLayout,
        seeds: JacobianSeeds,
    ) -> Tensor:
        """Return (seed_count, component_count) dA along each seed's pair tangents."""

    def multiply_sparse(
        self, pattern: CsrPattern, entries: Tensor, segments: Segments, *inputs: Tensor
    ) -> Tensor:
        """Multiply each row of the joined `inputs` by its center's sparse matrix.

        `entries` (center_count, entry_count) holds the values of `pattern`.
        """

    def add_layer_rows(
        self, rows: Tensor, first_column: int, seeds: ElementSeeds, layer: LayerTangents
    ) -> None:
        """Add each seed's (dg ⊗ x + g ⊗ dx, dg) to its row, from `first_column` on."""

    def add_radial_rows(
        self,
        rows: Tensor,
        graph: AtomGraph,
        basis: Splines,
        basis_means: Tensor,
        angular: Tensor,
        layout: MomentLayout,
        seeds: JacobianSeeds,
        moment_gradients: Tensor,
        moment_gradient_tangents: Tensor,
    ) -> None:
        """Add the seeds' derivatives with respect to the radial coefficients c.

        `rows` is (row_count, pair_type_count, channel_count, term_count). With a the
        moments of `basis` less `basis_means` (element, element, term), A = c·a, and
        the derivative is d(∂E/∂A)·a + ∂E/∂A·da. `angular` is that of `PairTerms`.
        Components of ∂E/∂A and of its tangents beyond those of `layout` are ignored.
        """
