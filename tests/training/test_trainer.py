import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorWithFlattening,
    default_data_collator,
)

from hf_qat import QATConfig, QATTrainer, QuantizerPlugin
from hf_qat.errors import QATError
from hf_qat.layers.head import Head
from hf_qat.training.kl import kl_term, summed_loss
from hf_qat.training.objective import Objective
from hf_qat.training.teacher import LiveTeacher
from tests import tiny


def trainer_for(model, folder, data=None, options=None, **changes):
    return QATTrainer(
        model,
        tiny.arguments(folder, **changes),
        train_dataset=data or tiny.dataset(),
        callbacks=[QuantizerPlugin(0)],
        **(options or {}),
    )


def summed_kl(student, head, teacher, teacher_head):
    return summed_loss(student, head, [(1, kl_term(teacher, teacher_head))])


@pytest.mark.parametrize("extras", [{}, {"softcap": 3.0}, {"factor": 0.5}])
def test_chunked_kl_matches_the_plain_one(extras, monkeypatch):
    monkeypatch.setattr(Head, "tokens_per_chunk", lambda *_: 7)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(20, 8), (30, 8), (30,)]]
    head, teacher, teacher_head = Head(*leaves[1:], **extras), torch.randn(20, 5), Head(torch.randn(30, 5))
    ours = summed_kl(leaves[0], head, teacher, teacher_head)
    actual, expected = head.logits(leaves[0]).log_softmax(-1), teacher_head.logits(teacher).softmax(-1)
    plain = torch.nn.functional.kl_div(actual, expected, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(3 * ours, leaves), torch.autograd.grad(3 * plain, leaves))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("weight", [1.0, 0.25, 0.0])
def test_the_loss_mixes_kl_and_the_models_own(architecture, weight, prepare, tmp_path):
    model, rows = prepare(architecture).eval(), tiny.tokens()
    trainer = trainer_for(model, tmp_path, options={"distill_weight": weight})
    own = model(input_ids=rows, labels=rows).loss.item()
    expected = weight * tiny.kl(tiny.build(architecture), model, rows[:, :-1]) + (1 - weight) * own
    assert trainer.compute_loss(model, {"input_ids": rows, "labels": rows}).item() == pytest.approx(
        expected, 1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_distillation_brings_the_model_closer(architecture, prepare, tmp_path):
    model = prepare(architecture, bits=3)
    before = tiny.kl(tiny.build(architecture), model)
    trainer_for(model, tmp_path, tiny.dataset(320, 32), max_steps=40, per_device_train_batch_size=8).train()
    assert tiny.kl(tiny.build(architecture), model) < 0.8 * before


def uneven_rows():
    rows = []
    for row, length in zip(tiny.tokens(4, 16), (16, 3, 9, 5), strict=True):
        mask = torch.arange(16) < length
        rows.append({"input_ids": row, "attention_mask": mask.long(), "labels": row.where(mask, -100)})
    return rows


def one_sgd_step(model, folder, weight=1.0, **changes):
    options = {"distill_weight": weight}
    trainer_for(
        model, folder, uneven_rows(), options, max_steps=1, optim="sgd", learning_rate=0.1, **changes
    ).train()
    return model.state_dict()


@pytest.mark.parametrize("weight", [1.0, 0.5])
def test_accumulation_equals_a_larger_batch(weight, prepare, tmp_path):
    whole = one_sgd_step(prepare(), tmp_path, weight, max_grad_norm=0)
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    torch.testing.assert_close(
        one_sgd_step(prepare(), tmp_path, weight, max_grad_norm=0, **split), whole, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_under_autocast_keeps_the_gradients(reentrant, prepare):
    def gradients(checkpointing):
        model = prepare(dtype=torch.bfloat16, embedding_bits=4).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=tiny.tokens(), labels=tiny.tokens(), use_cache=False).loss
        loss.backward()
        return {
            name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad
        }

    tiny.assert_same(gradients(True), gradients(False))


def test_a_classifier_distils(source, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(
        source("bert"), quantization_config=QATConfig(bits=2)
    )
    data = [{"input_ids": row, "labels": index % 2} for index, row in enumerate(tiny.tokens(64))]
    trainer = trainer_for(model, tmp_path, data, max_steps=32, learning_rate=1e-4)
    before = trainer.evaluate(data)["eval_loss"]
    trainer.train()
    assert 0 < trainer.evaluate(data)["eval_loss"] < 0.5 * before


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModelForSequenceClassification])
def test_a_named_teacher_may_be_of_another_architecture(kind, source, tmp_path):
    (teacher := kind.from_pretrained(source("llama"))).save_pretrained(tmp_path / "teacher")
    model = kind.from_pretrained(source("gpt2"), quantization_config=QATConfig()).eval()
    trainer = QATTrainer(model, tiny.arguments(tmp_path), teacher=tmp_path / "teacher")
    batch = {"input_ids": tiny.tokens(1)}
    ours, theirs = (each(**batch).logits.flatten(0, -2).log_softmax(-1) for each in (model, teacher))
    expected = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    torch.testing.assert_close(trainer.compute_loss(model, batch), expected)


def test_a_teacher_with_another_vocabulary_is_refused(prepare, tmp_path):
    with pytest.raises(QATError, match="same vocabulary"):
        trainer_for(prepare(), tmp_path, options={"teacher": tiny.build("llama", vocab_size=300)}).train()


def test_kl_in_bf16_survives_a_large_offset_in_the_logits():
    torch.manual_seed(0)
    head, features = Head(torch.randn(500, 16) / 4 + 8), torch.randn(64, 16) - 1
    student = (features + 0.1 * torch.randn_like(features)).bfloat16().float()
    with torch.autocast("cpu", torch.bfloat16):
        rough = summed_kl(student, head, features, head)
    assert rough.item() == pytest.approx(summed_kl(student, head, features, head).item(), rel=0.1)


@pytest.mark.parametrize("is_named", [True, False])
def test_the_teacher_sees_packed_documents_as_the_student_does(is_named, prepare, source, tmp_path):
    model, rows = prepare(bits=8), tiny.tokens(4)
    trainer = QATTrainer(model, tiny.arguments(tmp_path), teacher=source() if is_named else None)
    packed = DataCollatorWithFlattening()([{"input_ids": row} for row in rows.tolist()])
    apart = trainer.compute_loss(model, {"input_ids": rows, "labels": rows})
    torch.testing.assert_close(trainer.compute_loss(model, packed), apart, rtol=0.01, atol=0)


def test_split_training_has_the_same_loss_for_a_mixture_of_experts(prepare, tmp_path):
    model, batch = prepare("mixtral"), {"input_ids": tiny.tokens(), "labels": tiny.tokens()}
    model.config.update({"output_router_logits": True, "router_aux_loss_coef": 1.0})
    teacher = tiny.build("mixtral")
    expected = QATTrainer(model, tiny.arguments(tmp_path), teacher=teacher).compute_loss(model, batch)
    features, head = LiveTeacher(teacher)({"input_ids": batch["input_ids"]})
    summed = Objective(model, head)(**batch, teacher_hidden_states=features[:, :-1].flatten(0, 1))
    assert expected > 1
    torch.testing.assert_close(summed / batch["labels"][:, 1:].numel(), expected)


@pytest.mark.parametrize("weight", [1.0, 0.25])
def test_a_cached_teacher_gives_the_loss_of_a_live_one(weight, prepare):
    model, batch = prepare(), default_data_collator(uneven_rows())
    live = Objective(model, teacher := LiveTeacher(tiny.build("llama")), weight)
    hidden, head = teacher({"input_ids": batch["input_ids"]})
    cached = Objective(model, head, weight)(**batch, teacher_hidden_states=hidden[live.counted(batch)])
    torch.testing.assert_close(cached, live(**batch))


def test_model_init_distils_each_new_model_without_dropout(prepare, tmp_path):
    options = {"args": tiny.arguments(tmp_path), "train_dataset": tiny.dataset()}
    direct = QATTrainer(prepare("gpt2"), callbacks=[QuantizerPlugin(0)], **options)
    made = QATTrainer(model_init=lambda: prepare("gpt2"), callbacks=[QuantizerPlugin(0)], **options)
    assert made.train().training_loss == direct.train().training_loss == made.train().training_loss
