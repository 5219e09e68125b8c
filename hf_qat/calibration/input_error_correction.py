"""Input-error correction (GPTAQ, Li et al. 2025; Qronos, Zhang et al. 2025).

A layer's inputs carry the errors of all quantized layers before it. Before it is rounded, its weight moves by
the least-squares change that gives the float model's outputs from those inputs. Most of the error is noise,
which least squares would overfit and each later layer would inherit. So the data is summed in two halves,
and the change keeps only what they agree on.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_qat import ranks
from hf_qat.calibration.block import Block
from hf_qat.calibration.hessian import (
    Hessian,
    add_product,
    cholesky,
    product_dtype,
    residual_weights,
    transposed,
)
from hf_qat.calibration.hooks import input_of
from hf_qat.kernels.device import in_full_precision
from hf_qat.kernels.products import matmul
from hf_qat.layers.states import standing_in
from hf_qat.layers.trainable import TrainableLayer

_RIDGE = 0.015


def gather_input_errors(
    block: Block, group: list[TrainableLayer], originals: dict[TrainableLayer, Tensor]
) -> tuple[Hessian, Tensor, bool]:
    """The Hessian of a group's inputs X, `X.T @ errors` for each half of the data, and whose errors they are.

    They are the inputs' (True) if those are fewer than the outputs. A layer that adds to the residual stream
    takes on the errors of the block's outputs.

    `originals` are the block's float weights. Those in force must be the ones quantized so far.
    """
    first = group[0]
    rows, width = first.matrix.shape
    is_last = len(group) == 1 and _adds_to_residual(block, first)
    hessian = Hessian(width, first.matrix.device)
    halves = first.matrix.new_zeros(2, width, rows if is_last else width)
    for index, batch in enumerate(block.batches):
        inputs, outputs = input_of(first, partial(block.quantized.run, index), finish=is_last)
        if inputs is None:
            continue
        weights = batch.root_weights(inputs)
        if is_last:  # it can make up for the errors in the residual stream too
            target = block.targets[index]
            weights = hessian.add(inputs, residual_weights(weights, block.original.inputs[index], target))
            errors = (target - outputs).flatten(0, -2)
        else:
            weights = hessian.add(inputs, weights)
            if (float_inputs := block.float_inputs.get(first, index)) is None:
                with standing_in(originals):
                    float_inputs, _ = input_of(first, partial(block.original.run, index))
            if float_inputs is None or float_inputs.shape != inputs.shape:  # an expert that got other tokens
                continue
            errors = float_inputs - inputs
        add_in_halves(halves, inputs, errors * weights.square(), index)
    hessian.add_other_ranks()
    ranks.add_up([halves])
    if is_last or sum(len(layer.matrix) for layer in group) > width:
        return hessian, halves, not is_last
    with in_full_precision(halves.device):
        weight = torch.cat([layer.matrix for layer in group])
        return hessian, _of_outputs(halves, weight), False


def add_in_halves(halves: Tensor, inputs: Tensor, errors: Tensor, turn: int) -> None:
    """Adds `inputs.T @ errors` to `[2, in, out]`. Taking turns evens out the padding at a batch's end."""
    columns, errors = transposed(inputs), errors.to(product_dtype(inputs.device))
    with in_full_precision(inputs.device):
        for half, (left, right) in enumerate(
            zip(columns.tensor_split(2, 1), errors.tensor_split(2), strict=True)
        ):
            add_product(halves[(half + turn) % 2], left, right, rough=True)


def ridge_factor(hessian: Hessian) -> Tensor:
    """The Cholesky factor that `correction` solves with."""
    return cholesky(hessian.damped(_RIDGE, _RIDGE))


def correction(factor: Tensor, halves: Tensor, weight: Tensor | None = None) -> Tensor:
    """The `[out, in]` change of the weight, by denoised ridge regression. It overwrites `halves`.

    With the `weight`, the errors in `halves` are those of its inputs. All ranks must call it.
    """
    halves[0].add_(halves[1])
    halves[1].mul_(-2).add_(halves[0])
    for each in halves:
        each.copy_(_by_columns(partial(torch.linalg.solve_triangular, factor, upper=False), each))
    if weight is not None:
        halves = _of_outputs(halves, weight)
    total, noise = halves
    sizes = noise.square().sum(0).clamp_min(1e-6 * total.square().sum(0)).sqrt()
    halves.div_(sizes).nan_to_num_(0, 0, 0)
    solve = partial(_by_columns, partial(torch.linalg.solve_triangular, factor.T, upper=True))
    if len(total) < total.shape[1]:  # the filter is the smaller, so it is the one to solve for
        change = matmul(solve(_wiener_filter(total.T, noise.T)), total)
    else:
        change = solve(matmul(total, _wiener_filter(total, noise)))
    return change.mul_(sizes).T.nan_to_num_(0, 0, 0)


def _by_columns(work: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """`work(matrix)`, where each column stands alone, so that each rank can take some."""
    tasks = [partial(lambda part: [work(part)], part) for part in matrix.chunk(ranks.count(), 1)]
    parts = [part for (part,) in ranks.divided(tasks, matrix.device)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _of_outputs(halves: Tensor, weight: Tensor) -> Tensor:
    return matmul(halves.flatten(0, 1), weight.T).unflatten(0, (2, -1))


def _wiener_filter(noisy: Tensor, noise: Tensor) -> Tensor:
    """The matrix that shrinks the singular values of `noisy`, given another draw of the noise in it."""
    home = torch.device("cpu") if noisy.is_mps else noisy.device  # MPS has no kernel for eigenvalues
    (powers, directions), (noise_powers,) = ranks.divided(
        [
            lambda: torch.linalg.eigh(matmul(noisy.T, noisy).to(home)),
            lambda: [torch.linalg.eigvalsh(matmul(noise.T, noise).to(home))],
        ],
        home,
    )
    kept = (1 - noise_powers / powers).where(powers > 0, 0).clamp_(0, 1)
    directions, kept = directions.to(noisy), kept.to(noisy)
    return matmul(directions * kept, directions.T)


def _adds_to_residual(block: Block, layer: TrainableLayer) -> bool:
    """Whether a shift of the layer's output shifts the block's output by as much."""
    if len(layer.matrix) != block.targets[0].shape[-1]:
        return False
    plain = block.quantized.run(0).float()

    def shift(module: TrainableLayer, args: object, output: Tensor) -> Tensor | None:
        """With several residual streams, the block has more outputs than the layer."""
        return output.float() + 1 if output.numel() == plain.numel() else None

    with layer.register_forward_hook(shift):
        shifted = block.quantized.run(0).float()
    return all(ranks.gathered(bool((shifted - plain - 1).abs().mean() < 1e-3)))
