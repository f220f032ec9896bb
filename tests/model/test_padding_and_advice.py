import pytest
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.errors import ConfigError

INDICES = torch.tensor([[4, 1, 1], [4, 4, 4], [0, 4, 3]])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("form", ["rows", "mean", "sum of flat", "weighted sum"])
def test_padding_is_as_in_torch(sparse, form):
    mode, arguments, keywords = "mean" if form == "mean" else "sum", (INDICES, None), {}
    if "flat" in form:
        arguments = INDICES.flatten(), torch.tensor([0, 1, 1, 7])
    if "weighted" in form:
        keywords = {"per_sample_weights": torch.arange(9.0).view(3, 3)}

    def forward(model):
        options = {"sparse": sparse, "padding_idx": -1}
        if form == "rows":
            return brew.embedding(model, INDICES, "table", 5, 2, **options)
        return brew.embedding_bag(
            model, *arguments, "table", 5, 2, mode=mode, **keywords, **options
        )

    model = pr.ModelHelper(forward).build()
    table = model.table.weight
    assert table[:4].all() and not table[4].any()
    table.data[4] = 7
    layer = nn.Embedding if form == "rows" else nn.EmbeddingBag
    more = {} if form == "rows" else {"mode": mode}
    oracle = layer.from_pretrained(table.detach().clone(), freeze=False, padding_idx=4, **more)
    optimizers = pr.RegistryOptimizer(model, pr.SGD(lr=1)), torch.optim.SGD(oracle.parameters(), 1)
    outputs = model(), oracle(INDICES) if form == "rows" else oracle(*arguments, **keywords)
    torch.testing.assert_close(*outputs)
    for output, optimizer in zip(outputs, optimizers, strict=True):
        output.sin().sum().backward()
        optimizer.step()
    torch.testing.assert_close(table, oracle.weight)


def test_a_sparse_tables_padding_row_is_not_touched():
    def forward(model):
        return brew.embedding(model, INDICES, "table", 5, 2, sparse=True, padding_idx=4)

    model = pr.ModelHelper(forward).build()
    model.table.weight.data.fill_(1)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1, weight_decay=0.5), backend="torch")
    (0 * model()).sum().backward()
    optimizer.step()
    assert model.table.weight[:, 0].tolist() == [0.5, 0.5, 1, 0.5, 1]
    with pytest.raises(ConfigError, match="5 rows, so padding_idx cannot be 5"):
        brew.embedding(model, INDICES, "table", 5, 2, padding_idx=5)


def test_caffe2s_names_are_answered():
    model, x = pr.ModelHelper(), torch.ones(1, 1, 3, 3)
    for name in ("spatial_bn", "max_pool", "relu", "arg_scope"):
        with pytest.raises(AttributeError, match=r"Use .* docs/coming-from\.md"):
            getattr(brew, name)
    with pytest.raises(AttributeError, match="KaimingUniform"):
        _ = pr.init.XavierFill
    with pytest.raises(ConfigError, match="Did you mean 'padding'"):
        brew.conv(model, x, "conv", 1, 3, pad=1)
    with pytest.raises(ConfigError, match="Did you mean 'stride'"):
        brew.conv(model, x, "conv", 1, 3, strides=1)
    with pytest.raises(ConfigError, match=r"takes no 'pad'\. Choose from"):
        brew.fc(model, x, "fc", 1, pad=1)
    with pytest.raises(ConfigError, match=r"Use init\.Normal"):
        brew.fc(model, x, "fc", 1, weight_init=("GaussianFill", {"std": 0.1}))
