"""The filter against ridge regression and the dense formula."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nnff.errors import DivergenceError
from nnff.optimizers import onednn, triangular
from nnff.optimizers.blocks import plan_blocks, regroup_layers
from nnff.optimizers.information import MIN_RELATIVE_INFORMATION
from nnff.optimizers.kalman import KalmanFilter
from tests.fake_cuda import fake_cuda_device

MEMORY_BUDGET = 1 << 30


def make_sampler(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator, dtype=dtype)


def compute_covariance(kalman):
    kalman.flush_updates()
    dtype = kalman.prior_precision.dtype
    inverse_factors = [
        block.solve_factor(torch.eye(size, dtype=dtype), transposed=True)
        for block, size in zip(kalman.blocks, kalman.block_sizes, strict=True)
    ]
    return torch.block_diag(*(factor @ factor.T for factor in inverse_factors))


@pytest.mark.skipif(
    not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()),
    reason="this build of torch lacks oneDNN or MKL",
)
def test_torch_provides_private_onednn_operator():
    assert onednn.is_available()


def test_onednn_is_unavailable_if_operator_changes(monkeypatch):
    monkeypatch.setattr(
        onednn, "multiply_transposed", lambda *_: torch.ops.mkldnn.removed_operator()
    )

    assert not onednn.is_available.__wrapped__()


@pytest.mark.parametrize("use_onednn", sorted({False, onednn.is_available()}))
@pytest.mark.parametrize("row_count", [0, 5, 333])
def test_triangular_operations_preserve_other_triangle(
    monkeypatch, use_onednn, row_count
):
    monkeypatch.setattr(onednn, "is_available", lambda: use_onednn)
    sample_normal = make_sampler(7, torch.float32)
    initial_matrix, H = (
        sample_normal(700, 700) + 700 * torch.eye(700),
        sample_normal(row_count, 700),
    )
    matrix = initial_matrix.clone()

    triangular.add_gram_matrix(matrix, H, 0.5, workspace_size=100_000)

    expected = (0.5 * initial_matrix + H.T @ H).triu()
    assert_close(matrix, expected + initial_matrix.tril(-1), rtol=1e-5, atol=1e-3)
    triangular.copy_upper_to_lower(matrix)
    assert triangular.factorize_lower(matrix)
    factor = torch.linalg.cholesky(expected.T)
    assert_close(matrix, factor + expected.triu(1), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("measures_prior", [False, True])
@pytest.mark.parametrize("row_count", [1, 7, 300])
def test_single_block_matches_ridge_regression(measures_prior, row_count):
    sample_normal = make_sampler(0)
    X, y, prior = sample_normal(300, 150), sample_normal(300), sample_normal(150).exp()
    kalman, w = KalmanFilter(prior, [150], MEMORY_BUDGET), torch.zeros(150).double()
    prior_measurement = (0 * prior, 0 * prior) if measures_prior else None

    for H, labels in zip(X.split(row_count), y.split(row_count), strict=True):
        w += kalman.update([(H, labels - H @ w)], prior_measurement=prior_measurement)

    information = X.T @ X + prior.diag()
    assert_close(w, torch.linalg.solve(information, X.T @ y), rtol=1e-8, atol=1e-10)
    assert_close(
        compute_covariance(kalman), information.inverse(), rtol=1e-8, atol=1e-10
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 80), min_size=1, max_size=4),
    row_counts=st.lists(st.sampled_from([1, 2, 30, 200]), min_size=1, max_size=6),
    forgetting_factor=st.sampled_from([1, 0.98, 0.5]),
    measures_prior=st.booleans(),
)
def test_blocks_match_dense_formula(
    sizes, row_counts, forgetting_factor, measures_prior
):
    sample_normal, N = make_sampler(1), sum(sizes)
    prior = sample_normal(N).exp()
    kalman, P = KalmanFilter(prior, sizes, MEMORY_BUDGET), (1 / prior).diag()
    block_mask = torch.block_diag(*(torch.ones(size, size) for size in sizes))

    def apply_dense_update(P, H, e, forgetting_factor):
        gain = (
            P
            @ H.T
            @ (forgetting_factor * torch.eye(len(H)).double() + H @ P @ H.T).inverse()
        )
        return gain @ e, block_mask * (P - gain @ H @ P) / forgetting_factor

    for m in row_counts:
        H, e, precisions, offsets = (
            sample_normal(m, N),
            sample_normal(m),
            sample_normal(N).exp(),
            sample_normal(N),
        )
        actual = kalman.update(
            [(H, e)],
            forgetting_factor,
            (precisions, offsets) if measures_prior else None,
        )
        if measures_prior:  # a separate measurement, applied first
            prior_step, P = apply_dense_update(
                P,
                precisions.sqrt().diag(),
                precisions.sqrt() * offsets,
                forgetting_factor,
            )
            step, P = apply_dense_update(P, H, e - H @ prior_step, 1)
            step += prior_step
        else:
            step, P = apply_dense_update(P, H, e, forgetting_factor)
        assert_close(actual, step, rtol=1e-6, atol=1e-8)
    assert_close(compute_covariance(kalman), P, rtol=1e-6, atol=1e-8)


def test_split_measurements_match_single_measurement():
    sample_normal = make_sampler(2)
    H, e, prior = sample_normal(90, 40), sample_normal(90), torch.ones(40).double()
    measurements = list(zip(H.split(25), e.split(25), strict=True))

    expected = KalmanFilter(prior, [40], MEMORY_BUDGET).update([(H, e)], 0.9)

    assert_close(
        KalmanFilter(prior, [40], MEMORY_BUDGET).update(measurements, 0.9), expected
    )
    assert_close(
        KalmanFilter(prior, [40], MEMORY_BUDGET).update(
            measurements, 0.9, (0 * prior, prior)
        ),
        expected,
    )


def test_covariance_is_bounded_in_unobserved_directions():
    """Without the lower bound on Λ, 5,000 updates would scale P by 10¹¹¹."""
    sample_normal, sizes = make_sampler(3, torch.float32), regroup_layers([14], 7).sizes
    true_parameters, w = sample_normal(14), torch.zeros(14)
    X = sample_normal(5_000, 14)
    X[:, 3], X[:, 9] = 0, X[:, 8]  # an unobserved parameter and difference
    kalman = KalmanFilter(torch.ones(14), sizes, MEMORY_BUDGET)

    for H in X.split(1):
        w += kalman.update([(H, H @ (true_parameters - w))], forgetting_factor=0.95)

    P = compute_covariance(kalman).double()
    assert P.diagonal().max() <= 1.01 / MIN_RELATIVE_INFORMATION
    assert all(block.packed_information.diagonal().min() > 0 for block in kalman.blocks)
    assert_close(X[:100] @ w, X[:100] @ true_parameters, rtol=0, atol=1e-3)


def test_float32_converges_with_ill_conditioned_rows():
    sample_normal = make_sampler(4, torch.float32)
    mixing = sample_normal(200, 200) * torch.logspace(-3, 3, 200)[:, None]
    true_parameters = sample_normal(200)

    for sizes in [200], [120, 80]:
        kalman, w = (
            KalmanFilter(torch.ones(200), sizes, MEMORY_BUDGET),
            torch.zeros(200),
        )
        for _ in range(30):
            H = sample_normal(400, 200) @ mixing
            w += kalman.update(
                [(H, H @ (true_parameters - w))],
                0.8,
                (0.2 * kalman.prior_precision, 0 * w),
            )
        assert (H @ (true_parameters - w)).norm() < 1e-3 * (H @ true_parameters).norm()


def test_samples_have_filter_covariance():
    sample_normal = make_sampler(5)
    kalman = KalmanFilter(sample_normal(6).exp(), [4, 2], MEMORY_BUDGET)
    kalman.update([(sample_normal(5, 6), sample_normal(5))])

    samples, P = kalman.draw_samples(100_000), compute_covariance(kalman)

    assert_close(
        samples.T @ samples / len(samples), P, rtol=0, atol=0.02 * float(P.max())
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("sizes", [[6], [4, 2]])
def test_non_finite_rows_raise_divergence_error(sizes, value):
    H, e = torch.ones(3, 6), torch.ones(3)
    H[1, 2] = value

    with pytest.raises(DivergenceError, match="not finite"):
        KalmanFilter(torch.ones(6), sizes, MEMORY_BUDGET).update(iter([(H, e)]))


def test_state_keys_match_file_format():
    state = KalmanFilter(torch.ones(6), [4, 2], MEMORY_BUDGET).state_dict()

    assert set(state) == {
        "block_sizes",
        "blocks",
        "pending_decay",
        "buffered_row_count",
    }
    assert set(state["blocks"]) == {"0", "1"}
    assert set(state["blocks"]["1"]) == {
        "packed_information",
        "information_diagonal",
        "U",
        "V",
        "is_factorized",
        "damping",
    }


class TransferCounter(TorchDispatchMode):
    """Counts the operations that would copy host data or wait for a GPU."""

    upload_count = synchronization_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in ("_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors"):
            self.synchronization_count += 1
        # `torch.tensor` and `new_tensor` lift host data; scalars are kernel arguments.
        if name == "lift_fresh" and args[0].ndim:
            self.upload_count += 1
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("measures_prior", [False, True])
@pytest.mark.parametrize(("part_count", "row_count"), [(1, 1), (1, 900), (12, 200)])
def test_single_block_update_synchronizes_at_most_twice(
    measures_prior, part_count, row_count
):
    sample_normal = make_sampler(8)
    H, e, prior = (
        sample_normal(row_count, 150),
        sample_normal(row_count),
        sample_normal(150).exp(),
    )

    def run_updates(device):
        prior_precision = prior.to(device)
        kalman = KalmanFilter(prior_precision, [150], MEMORY_BUDGET)
        measurements = [(H.to(device), e.to(device))] * part_count
        prior_measurement = (
            (prior_precision, prior_precision) if measures_prior else None
        )
        for _ in range(2):
            with TransferCounter() as counter:
                step = kalman.update(measurements, 0.9, prior_measurement)
            assert counter.upload_count == 0
            assert 1 <= counter.synchronization_count <= 2
        return step.cpu()

    with fake_cuda_device():
        actual = run_updates("cuda")

    assert_close(actual, run_updates("cpu"))


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the total bytes of the live tensors that operations have returned."""

    def __init__(self, *ignored):
        super().__init__()
        self.live = {tensor.untyped_storage().data_ptr(): 0 for tensor in ignored}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if (address := storage.data_ptr()) not in self.live:
                    self.live[address] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, address, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("memory_budget", [2 * 4 * 1500**2, 8 << 20, 2 << 20])
@pytest.mark.parametrize("row_count", [3, 400])
def test_peak_bytes_are_within_budget(memory_budget, row_count):
    sample_normal = make_sampler(6, torch.float32)
    plan = plan_blocks([100, 1200, 200], memory_budget, itemsize=4)
    H, e, prior = (
        sample_normal(row_count, 1500),
        sample_normal(row_count),
        torch.ones(1500),
    )

    with PeakMemoryTracker(H, e, prior) as tracker:
        kalman = KalmanFilter(prior, plan.sizes, memory_budget)
        for prior_measurement in None, None, (prior, prior):
            kalman.update([(H, e)], 0.99, prior_measurement)

    assert plan.memory / 2 < tracker.peak <= memory_budget
