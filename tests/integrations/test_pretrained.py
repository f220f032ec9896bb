"""Published models: their tags, and AdamW against torch's with groups made by hand."""

import copy
import os

import pytest
import torch

import paramreg as pr
from paramreg.optim.explain import describe

transformers = pytest.importorskip("transformers")


def gpt2_tags(name):
    if name.startswith(("transformer.wte", "transformer.wpe")):
        return ["embedding", "head", "shared"] if "wte" in name else ["embedding"]
    return tags_by_name(name, is_norm=".ln_" in name)


def resnet_tags(name):
    if name.startswith("classifier"):
        return sorted(["head", *tags_by_name(name, is_norm=False)])
    is_statistic = "running_" in name or "num_batches" in name
    return ["computed"] if is_statistic else tags_by_name(name, is_norm="normalization" in name)


def tags_by_name(name, is_norm):
    if name.endswith("bias"):
        return ["bias", "norm"] if is_norm else ["bias"]
    return ["norm"] if is_norm else ["weight"]


def text_batch():
    tokens = torch.randint(1000, (1, 4))
    return {"input_ids": tokens, "labels": tokens}


def image_batch():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(1000, (2,))}


@pytest.mark.parametrize(
    ("name", "kind", "tags_of", "batch"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", gpt2_tags, text_batch),
        ("microsoft/resnet-50", "AutoModelForImageClassification", resnet_tags, image_batch),
    ],
)
@pytest.mark.slow
def test_a_published_model_is_tagged_rightly_and_trains_as_with_torch(name, kind, tags_of, batch):
    try:
        model = getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    twin, settings = copy.deepcopy(model), {"lr": 1e-4, "eps": 1e-6}
    no_decay = pr.Policy(tags=["bias", "norm"], set={"weight_decay": 0})
    ours = pr.RegistryOptimizer(model, pr.AdamW(weight_decay=10, **settings), [no_decay])

    rows = describe(ours.registry)
    assert {n for row in rows for n in (row["name"], *row["aliases"])} == set(model.state_dict())
    assert [row["tags"] for row in rows] == [tags_of(row["name"]) for row in rows]
    assert max(map(len, ours.explain().splitlines())) <= 100

    groups = [
        {"params": [p for p in twin.parameters() if p.ndim > 1], "weight_decay": 10},
        {"params": [p for p in twin.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    theirs = torch.optim.AdamW(groups, fused=True, **settings)
    torch.manual_seed(0)
    gradients = [torch.autograd.grad(twin(**batch()).loss, list(twin.parameters())) for _ in "ab"]
    for step in range(20 if os.environ.get("PARAMREG_EVERY_KERNEL") else 4):
        for mine, its, grad in zip(
            model.parameters(), twin.parameters(), gradients[step % 2], strict=True
        ):
            mine.grad = its.grad = grad.contiguous()
        ours.step(), theirs.step()
    for mine, its in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.allclose(mine, its, rtol=1e-5, atol=1e-7)


def on_meta(family, kind="AutoModel", **settings):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **settings)
        return getattr(transformers, kind).from_config(config)


@pytest.mark.parametrize("family", ["llama", "opt", "bloom", "t5", "bert"])
def test_norms_are_found_whatever_they_are_called(family):
    for info in pr.Registry.from_module(on_meta(family, num_hidden_layers=1)):
        assert ("norm" in info.tags) == ("norm" in info.name.lower() or "ln_f" in info.name)
        assert ("weight" in info.tags) == (info.param.ndim == 2 and "embedding" not in info.tags)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("cohere", {"use_qk_norm": True}, {"q_norm.weight": "norm"}),
        ("mamba", {}, {"A_log": "", "conv1d.weight": "kernel weight"}),
        ("convnextv2", {}, {"grn.weight": "norm", "grn.bias": "bias norm"}),
        ("sam_vision_model", {}, {"rel_pos_h": "embedding"}),
        ("clip_vision_model", {}, {"class_embedding": "embedding"}),
        ("wav2vec2", {}, {"original0": "", "original1": "kernel weight"}),
        ("mixtral", {}, {"gate.weight": "router weight", ("down_proj", "w2.weight"): "weight"}),
        ("llama4_text", {}, {"gate_up_proj": "transposed weight"}),
        ("gpt_oss", {}, {"router.bias": "bias router", "down_proj": "transposed weight"}),
    ],
)
def test_unusual_parameters_are_told_from_weights(family, settings, expected):
    registry = pr.Registry.from_module(on_meta(family, num_hidden_layers=1, **settings))
    for ending, tags in expected.items():
        assert {" ".join(sorted(i.tags)) for i in registry if i.name.endswith(ending)} == {tags}


def test_the_documented_muon_recipe_takes_a_mixture_of_experts_hidden_matrices():
    model = on_meta("mixtral", "AutoModelForCausalLM", num_hidden_layers=1)
    hidden = pr.Policy(tags="weight", exclude={"tags": ["head", "router"]}, optimizer=pr.Muon())
    registry = pr.RegistryOptimizer(model, pr.AdamW(), [hidden]).registry
    left_out = [i.name for i in registry if i.param.ndim > 1 and type(i.optimizer) is not pr.Muon]
    assert [name.split(".")[-2] for name in left_out] == ["embed_tokens", "gate", "lm_head"]
    assert "lm_head.weight" in registry.select(tags="weight")
