"""What the tests of modules and adapters share: which ops ran, and whether the results are right."""

import contextlib
import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sublayers
from sublayers._tools.comparator import compare

FUSED = {"glu_ffn": 1, "glu_ffn_backward": 1}
GATE_ALONE = {"glu": 1, "glu_backward": 1}
UNFUSED = {}


def both_ways(**counts):
    """The counts of these ops and of their backward ops."""
    return {f"{name}{suffix}": count for name, count in counts.items() for suffix in ("", "_backward")}


class OpCounter(TorchDispatchMode):
    """Counts the calls of sublayers' ops by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sublayers":
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


class CompiledOpCounter:
    """A `torch.compile` backend that counts, by name, the sublayers ops in each graph that is executed."""

    def __init__(self):
        self.counts = Counter()

    def __call__(self, graph, example_inputs):
        targets = [str(node.target).split(".") for node in graph.graph.nodes]
        op_names = [target[1] for target in targets if target[0] == "sublayers"]

        def run_graph(*args):
            self.counts.update(op_names)
            return graph(*args)

        return run_graph


def assert_compiled_ops(original, call, expected_counts, *, fullgraph=True, **tolerances):
    """The compiled graphs of a patched copy contain `expected_counts`, and match `call(original)`."""
    model, counter = patched_copy(original), CompiledOpCounter()
    expected = call(original)
    torch.compiler.reset()
    actual = call(torch.compile(model, backend=counter, fullgraph=fullgraph))
    assert counter.counts == expected_counts, counter.counts
    torch.testing.assert_close(actual, expected, **tolerances)


def randomise(module):
    """Weights large enough that a wrong activation or swapped halves would show."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        values = torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5
        parameter.data.copy_(values)
    return module


def sample(*shape, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def results(module, x, call=None, autocast=None):
    """The output, and the gradient of the input and of each trainable parameter."""
    inputs = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if x.is_floating_point():
        x = inputs["input"] = x.detach().requires_grad_()
    torch.manual_seed(2)
    with torch.autocast(x.device.type, autocast) if autocast else contextlib.nullcontext():
        output = call(module, x) if call else module(x)
    # Values that every dtype holds exactly.
    grad = sample(*output.shape, device=x.device, dtype=torch.bfloat16).mul(8).round().to(output.dtype) / 8
    gradients = torch.autograd.grad(output, list(inputs.values()), grad, allow_unused=True)
    return {"output": output} | {name: g for name, g in zip(inputs, gradients, strict=True) if g is not None}


def assert_same_results(module, original, x, ops, *, call=None, autocast=None, exact=None, backend="triton"):
    """`module`, on `backend`, runs exactly `ops` and is as accurate as `original`."""
    with sublayers.use_backend(backend), OpCounter() as counter:
        actual = results(module, x, call, autocast)
    assert counter.counts == ops
    eager = results(original, x, call, autocast)
    exact = copy.deepcopy(original).double() if exact is None else exact
    truth = results(exact, x.double() if x.is_floating_point() else x, call)
    assert actual.keys() == eager.keys()
    longest_sum = max(max(p.shape) for p in original.parameters())
    for name, value in actual.items():
        compare(name, value, eager[name], truth[name], reduction=longest_sum)


def assert_same_attention(original, x, ops, call, exact=None):
    """A patched copy runs exactly `ops`, and in float64 gives the output and gradients of `original`.

    The tolerance allows for hosts that take their softmax in float32.
    """
    model = copy.deepcopy(original).double()
    with OpCounter() as counter:
        actual = results(patched_copy(model), x.double(), call)
    assert counter.counts == ops
    torch.testing.assert_close(actual, results(exact or model, x.double(), call), rtol=1e-5, atol=1e-5)


def patched_copy(original, **options):
    module = copy.deepcopy(original)
    report = sublayers.patch(module, **options)
    assert report.patched, report
    return module


class LlamaLike(nn.Module):
    """A user's own feed-forward, so that most tests need no other library."""

    def __init__(self, width=16, hidden=24):
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden)
        self.up_proj = nn.Linear(width, hidden)
        self.down_proj = nn.Linear(hidden, width)
        self.act = nn.SiLU()
        self.drop = nn.Dropout(0.0)
        self.limit = None
        randomise(self)

    def forward(self, hidden_states):
        gate = self.gate_proj(hidden_states)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
        return self.down_proj(self.drop(self.act(gate) * self.up_proj(hidden_states)))
