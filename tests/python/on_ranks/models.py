"""Models that people train, unchanged, under DataParallel."""

import lockstep
import pytest
import torch
from torch import nn
from twins import (
    DEVICE,
    RANKS,
    assert_trains_alike,
    batches,
    chats,
    own_loss,
    tiny_qwen,
    train,
    with_lora,
)


def test_each_rank_computes_only_its_rows():
    layer, rows = nn.Linear(2, 5).to(DEVICE), []
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert len(lockstep.DataParallel(layer)(torch.ones(2 * RANKS, 2))) == 2 * RANKS
    assert rows == [2]


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_classifier_with_batch_norm(library):
    if library == "timm":
        model = pytest.importorskip("timm").create_model("test_efficientnet", num_classes=3)
    else:
        models = pytest.importorskip("torchvision.models")
        model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)
    data = batches(3, 40, 40)
    optimizer = lambda model: torch.optim.SGD(model.parameters(), 1e-3)  # noqa: E731
    assert_trains_alike(
        model.to(DEVICE, torch.double),
        lambda model: train(model, data, optimizer=optimizer(model)),
        tolerance=1e-7,
    )


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_language_model_whose_loss_is_a_mean_over_tokens(has_lora):
    model, data = tiny_qwen().to(DEVICE), chats()
    model = with_lora(model) if has_lora else model
    assert_trains_alike(model, lambda model: train(model, data, own_loss), tolerance=1e-5)


@pytest.mark.parametrize("head", ["MaskedLM", "SequenceClassification", "TokenClassification"])
def test_an_encoder_of_transformers(head):
    import transformers

    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        num_labels=50,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model, data = getattr(transformers, f"BertFor{head}")(config).to(DEVICE), chats()
    if head == "SequenceClassification":
        data = [each | {"labels": each["input_ids"][:, 0]} for each in data]
    assert_trains_alike(model, lambda model: train(model, data, own_loss), tolerance=1e-5)


def test_a_gan_with_a_gradient_penalty():
    def net(inputs, outputs):
        return nn.Sequential(
            nn.Conv1d(inputs, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, outputs, 1)
        )

    def loop(nets):
        generator, critic = nets.values()
        optimizers = [torch.optim.Adam(each.parameters(), 1e-2, eps=1e-3) for each in nets.values()]
        for (real, _), (noise, _) in zip(reals, noises, strict=True):
            fake = generator(noise)
            between = ((real + fake.detach()) / 2).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            critic.zero_grad()
            gap = critic(fake.detach()).tanh().mean() - critic(real).tanh().mean()
            (gap + (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
            optimizers[1].step()
            generator.zero_grad()
            (-critic(fake).tanh().mean()).backward()
            optimizers[0].step()

    def wrap(nets):
        return {name: lockstep.DataParallel(each) for name, each in nets.items()}

    reals, noises = batches(2, 5), batches(3, 5)
    nets = nn.ModuleDict({"generator": net(3, 2), "critic": net(2, 1)})
    assert_trains_alike(nets.to(DEVICE, torch.double), loop, wrap)


def test_a_contrastive_loss_with_a_learnt_temperature():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.text = nn.Linear(4, 3), nn.Linear(4, 3)
            self.scale = nn.Parameter(torch.tensor(1.0))

        def forward(self, pair):
            return {"both": (self.image(pair[0]), self.text(pair[1])), "scale": self.scale.exp()}

    def loss_of(model, batch):
        out = model(batch[0].unbind(1))
        logits = out["both"][0] @ out["both"][1].T * out["scale"]
        return nn.functional.cross_entropy(logits, torch.arange(len(logits), device=DEVICE))

    data = batches(2, 4)
    assert_trains_alike(Towers().to(DEVICE, torch.double), lambda m: train(m, data, loss_of))


@pytest.mark.parametrize("kind", ["unshifted", "weighted", "another_index", "tuple", "regression"])
def test_any_mean_that_transformers_returns_is_weighed_by_its_own_divisor(kind):
    import transformers

    class Weighted(transformers.Qwen2ForCausalLM):
        def forward(self, labels, **inputs):
            logits, weights = super().forward(**inputs).logits, torch.arange(50.0, device=DEVICE)
            return (nn.CrossEntropyLoss(weights)(logits.mT, labels),)

    model, data, options = tiny_qwen(), chats(), {}
    if kind == "unshifted":
        sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "dropout": 0}
        config = transformers.BartConfig(vocab_size=50, decoder_ffn_dim=8, **sizes)
        model = transformers.BartForCausalLM(config)
    elif kind == "weighted":
        model = Weighted(model.config)
    elif kind == "another_index":
        data, options = [b | {"labels": b["labels"].clamp(0)} for b in data], {"ignore_index": 0}
    elif kind == "tuple":
        options = {"return_dict": False}
    else:
        model = transformers.Qwen2ForSequenceClassification(
            tiny_qwen(num_labels=1, pad_token_id=0).config
        )
        data = [each | {"labels": each["input_ids"][:, 0] / 50} for each in data]
    assert_trains_alike(
        model.to(DEVICE),
        lambda model: train(model, data, lambda model, batch: model(**batch, **options)[0]),
        tolerance=1e-5,
    )
