"""BPM follows its equations, torch's conventions and its paper's results."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

from nnff.errors import InputError
from nnff.optimizers.bpm import BPM
from scripts.xor_tables import train_xor


def make_parameter(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def run_steps(optimizer, steps):
    """Minimize Σ cosh(w) over all parameters of `optimizer`."""
    parameters = [w for group in optimizer.param_groups for w in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum(w.cosh().sum() for w in parameters).backward()
        optimizer.step()


def run_reference_steps(w, steps, lr=0.8, p0=0.9, heating=0.05, n=2):
    previous, p = w, p0
    for _ in range(steps):
        x = w - previous
        previous, w = w, w - lr * math.sinh(w) + p * x * math.exp(-(x ** (2 * n)))
        p = min(0.988, p * math.log(math.e + heating * (1 - p)))
    return w


@pytest.mark.parametrize(
    "settings",
    [{}, {"lr": 0.3, "p0": 0.5, "heating": 0.0, "n": 1}, {"heating": 2.0, "n": 3}],
    ids=["defaults", "unheated", "capped"],
)
def test_step_matches_reference_equations(settings):
    initial_values = [1.5, -0.9, 0.01]  # first steps above, near and far below |x| = 1
    parameter = make_parameter(*initial_values)

    run_steps(BPM([parameter], **settings), 25)

    expected = [run_reference_steps(w, 25, **settings) for w in initial_values]
    assert parameter.tolist() == pytest.approx(expected, rel=1e-7)  # roundoff grows


def test_small_steps_match_classical_momentum():
    actual, expected = make_parameter(1e-4), make_parameter(1e-4)

    run_steps(BPM([actual], lr=0.1, p0=0.7, heating=0), 10)
    run_steps(torch.optim.SGD([expected], lr=0.1, momentum=0.7), 10)

    assert_close(actual, expected, rtol=1e-12, atol=0)


def test_parameter_groups_override_hyperparameters():
    first, second = make_parameter(1.0), make_parameter(1.0)
    overrides = {"lr": 0.1, "p0": 0.2, "heating": 0.5, "n": 1}

    run_steps(BPM([{"params": [first]}, {"params": [second], **overrides}]), 5)

    assert first.item() == pytest.approx(run_reference_steps(1.0, 5))
    assert second.item() == pytest.approx(run_reference_steps(1.0, 5, **overrides))


def test_step_calls_closure_and_skips_unused_parameters():
    used, unused = make_parameter(1.0), make_parameter(2.0)

    def compute_loss():
        loss = used.square().sum()
        loss.backward()
        return loss

    assert BPM([used, unused], lr=0.25).step(compute_loss).item() == 1.0
    assert (used.item(), unused.item()) == (0.5, 2.0)


def test_loaded_state_resumes_exactly(tmp_path):
    parameter = make_parameter(1.5, -0.3)
    optimizer = BPM([parameter], lr=0.2, heating=0.3)
    run_steps(optimizer, 4)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    parameter_copy = copy.deepcopy(parameter)
    restored = BPM([parameter_copy])

    restored.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    run_steps(optimizer, 4)
    run_steps(restored, 4)

    assert torch.equal(parameter_copy, parameter)


def test_momentum_of_large_step_vanishes_without_overflow():
    parameter = torch.zeros(1, requires_grad=True)
    optimizer = BPM([parameter], lr=1.0)

    for gradient in (1e20, 0.0):
        parameter.grad = torch.tensor([gradient])
        optimizer.step()

    assert torch.equal(parameter, torch.tensor([-1e20]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -0.1),
        ("lr", math.nan),
        ("lr", "fast"),
        ("p0", 1.0),
        ("p0", -0.1),
        ("heating", -1),
        ("heating", math.inf),
        ("n", 0),
        ("n", 1.5),
    ],
)
def test_invalid_hyperparameter_error_names_it(name, value):
    with pytest.raises(InputError, match=f"BPM: {name} is"):
        BPM([make_parameter(1.0)], **{name: value})
    with pytest.raises(InputError, match=f"BPM: {name} is"):
        BPM([{"params": [make_parameter(1.0)], name: value}])


def test_xor_step_counts_match_paper():
    steps, _ = train_xor(BPM, [1e-1, 1e-2, 1e-3, 1e-4, 1e-5], runs=1000)

    expected = [79, 90, 105, 128, 164]  # means of only 100 runs, hence the 15%
    assert steps.nanmean(dim=1).tolist() == pytest.approx(expected, rel=0.15)
    assert steps[-1].isnan().double().mean() <= 0.08
