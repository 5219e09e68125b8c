import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, calibrate
from hf_qat.calibration.hessian import Hessian
from hf_qat.calibration.input_error_correction import add_in_halves, correction, ridge_factor
from tests import tiny

TOKENS, WIDTH = 4096, 64


def correction_for(inputs, errors):
    hessian, halves = Hessian(WIDTH, inputs.device), torch.zeros(2, WIDTH, errors.shape[1])
    for turn, (rows, wanted) in enumerate(zip(inputs.split(512), errors.split(512), strict=True)):
        hessian.add(rows, torch.ones(len(rows)))
        add_in_halves(halves, rows, wanted, turn)
    return correction(ridge_factor(hessian), halves).T


def problem(outputs, strength, noise):
    torch.manual_seed(0)
    inputs, truth = torch.randn(TOKENS, WIDTH), strength * torch.randn(WIDTH, 2) @ torch.randn(2, outputs)
    return inputs, inputs @ truth + noise * torch.randn(TOKENS, outputs), truth


@pytest.mark.parametrize("outputs", [32, 200])
def test_a_change_that_the_data_shows_clearly_is_found(outputs):
    inputs, errors, truth = problem(outputs, strength=1, noise=0.1)
    assert (correction_for(inputs, errors) - truth).norm() < 0.2 * truth.norm()


@pytest.mark.parametrize("outputs", [32, 200])
@pytest.mark.parametrize("strength", [0, 0.01])
def test_less_noise_is_learned_than_by_least_squares(outputs, strength):
    inputs, errors, truth = problem(outputs, strength, noise=1)
    plain = torch.linalg.lstsq(inputs, errors).solution
    assert (correction_for(inputs, errors) - truth).norm() < 0.5 * (plain - truth).norm()


@pytest.mark.parametrize("value", [0, torch.inf, torch.nan])
def test_an_output_that_has_no_error_or_overflows_is_left_alone(value):
    inputs, errors, truth = problem(32, strength=1, noise=0.1)
    errors[:, 0] = value
    step = correction_for(inputs, errors)
    assert not step[:, 0].any()
    assert (step - truth)[:, 1:].norm() < 0.2 * truth.norm()


def test_a_token_with_a_huge_hidden_state_does_not_harm_the_others(tmp_path):
    """Its embedding's rounding error is huge too, and no block can undo that."""
    sink, rows = 7, tiny.tokens(16, 32, seed=7)

    def kl_of_the_others(size):
        original = tiny.build("llama", tie_word_embeddings=False)
        original.model.embed_tokens.weight.detach()[sink] *= size
        original.save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=QATConfig(embedding_bits=4)
        )
        calibrate(
            model, [batch["input_ids"].index_fill(1, torch.tensor(0), sink) for batch in tiny.batches(8, 8)]
        )
        return tiny.kl(original, model, rows.where(rows != sink, 0))

    assert kl_of_the_others(1000) < 1.2 * kl_of_the_others(1)
