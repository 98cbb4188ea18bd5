"""The memory budget GMem, and the covariance blocks that fit in it."""

from itertools import islice

import numpy as np
import torch

from nnff.config import Settings
from nnff.distributed import ProcessGroup
from nnff.errors import InputError
from nnff.graph.structures import StructureBatch
from nnff.hardware import get_host_memory
from nnff.jacobian.rows import iterate_jacobian_rows
from nnff.model import Model
from nnff.models.potential import Potential
from nnff.models.prediction import predict_observables
from nnff.optimizers.blocks import BlockPlan, plan_blocks, regroup_layers

MAX_CPU_BUDGET_BYTES = 2 << 30  # and at most a quarter of a rank's host memory
FRAGMENTATION_FACTOR = 1.5  # multiplies the measured working set
GPU_RESERVE_BYTES = 768 << 20  # for library workspaces and larger batches


def choose_memory_budget(
    model: Model,
    precision: str,
    sample: StructureBatch,
    device: torch.device,
    process_group: ProcessGroup,
) -> int:
    """Return GMem: on a GPU, the free memory minus the working set of training."""
    if device.type == "cpu":
        local_budget = min(
            MAX_CPU_BUDGET_BYTES,
            get_host_memory() // process_group.local_world_size // 4,
        )
    else:
        working_bytes = _measure_working_set(
            model.create_potential(device, precision), sample
        )
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        local_budget = max(
            0,
            free_bytes - int(FRAGMENTATION_FACTOR * working_bytes) - GPU_RESERVE_BYTES,
        )
    return min(process_group.all_gather(local_budget))


def choose_blocks(
    settings: Settings,
    layer_sizes: list[int],
    inherited_sizes: list[int] | None,
    device: torch.device,
    process_group: ProcessGroup,
) -> BlockPlan:
    """`inherited_sizes` are the block sizes of a covariance to continue from."""
    itemsize, budget = np.dtype(settings.precision).itemsize, settings.memory or 0
    if inherited_sizes is not None:
        blocks = BlockPlan(
            max(inherited_sizes), inherited_sizes, itemsize, process_group.world_size
        )
    elif settings.block_size is not None:
        blocks = regroup_layers(
            layer_sizes, settings.block_size, itemsize, process_group.world_size
        )
    else:
        blocks = plan_blocks(layer_sizes, budget, itemsize, process_group.world_size)
    if blocks.memory > budget and settings.block_size is None:
        raise InputError(
            f"The blocks of the inherited covariance need {blocks.memory:,} bytes on a "
            f"rank, and GMem is {budget:,}. Give --memory {blocks.memory}, or use "
            "more ranks."
        )
    if device.type == "cpu":
        total_bytes = get_host_memory() // process_group.local_world_size
    else:
        _, total_bytes = torch.cuda.mem_get_info(device)
    if blocks.memory > total_bytes:
        raise InputError(
            f"Blocks of up to {max(blocks.sizes):,} parameters need "
            f"{blocks.memory / 2**30:.1f} GiB, but there are only "
            f"{total_bytes / 2**30:.1f}. Lower --memory or --block-size."
        )
    return blocks


def _measure_working_set(potential: Potential, sample: StructureBatch) -> int:
    """Return the peak GPU bytes of a prediction and its Jacobian rows."""
    device = potential.parameters.device
    torch.cuda.reset_peak_memory_stats(device)
    baseline_bytes = torch.cuda.memory_allocated(device)
    predict_observables(potential, sample)
    # The filter still holds one chunk of rows while the next is computed.
    list(islice(iterate_jacobian_rows(potential, sample, include_stress=True), 2))
    return torch.cuda.max_memory_allocated(device) - baseline_bytes
