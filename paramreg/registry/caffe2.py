"""Hints in error messages for users who write a Caffe2 name."""

from collections.abc import Sequence

from paramreg.errors import suggest

SEE_TABLE = 'For Caffe2\'s names, see "Layers and fillers" in docs/coming-from.md.'

_LAYERS = {
    "spatial_bn": "brew.batch_norm, whose momentum is 1 minus Caffe2's",
    "conv_nd": "brew.conv",
    "group_conv": "brew.conv with groups=",
    "max_pool": "torch.nn.functional.max_pool2d",
    "average_pool": "torch.nn.functional.avg_pool2d",
    "relu": "torch.relu",
    "tanh": "torch.tanh",
    "softmax": "torch.softmax",
    "concat": "torch.cat",
    "sum": "+",
    "transpose": "torch.permute",
    "lrn": "torch.nn.functional.local_response_norm",
    "prelu": "model.adopt(name, nn.PReLU(...))",
    "conv_transpose": "model.adopt(name, nn.ConvTranspose2d(...))",
    "instance_norm": "model.adopt(name, nn.InstanceNorm2d(...))",
    "spatial_gn": "model.adopt(name, nn.GroupNorm(...))",
    "arg_scope": "functools.partial, or a dict of keywords",
}
_KEYWORDS = {
    "pad": "Did you mean 'padding'?",
    "pads": "Did you mean 'padding'?",
    "no_bias": "Write bias=False.",
    "epsilon": "Did you mean 'eps'?",
    "is_test": "Call model.eval() instead.",
    "order": "Channels always come first.",
    "dim_in": "The input's size is read from the input.",
    "axis": "Flatten the input first, as in x.flatten(1).",
    "use_cudnn": "Leave it out.",
}
_FILLERS = {
    "XavierFill": "init.KaimingUniform(gain=1)",
    "MSRAFill": "init.Normal(sqrt(2 / fan_out))",
    "GaussianFill": "init.Normal(std)",
    "UniformFill": "init.Uniform(low, high)",
    "ConstantFill": "init.Constant(value)",
    "GivenTensorFill": "init.External(tensor)",
}


def layer_advice(name: str, known: Sequence[str]) -> str:
    return f"Use {_LAYERS[name]}. {SEE_TABLE}" if name in _LAYERS else suggest(name, known)


def keyword_advice(name: str, known: Sequence[str]) -> str:
    advice = _KEYWORDS.get(name, "")
    offered = advice.split("'")[1] if advice.startswith("Did") else None
    return f"{advice} {SEE_TABLE}" if advice and offered in (None, *known) else suggest(name, known)


def filler_advice(given: object) -> str:
    """Name the initializer that replaces a Caffe2 filler, or return "" if this is no filler."""
    name = given[0] if isinstance(given, tuple) and given else given
    return (
        f"Use {_FILLERS[name]}. {SEE_TABLE}" if isinstance(name, str) and name in _FILLERS else ""
    )
