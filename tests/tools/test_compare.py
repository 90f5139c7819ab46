"""`sublayers.compare`."""

import copy
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sublayers
from environment import DEVICE, ROOT, assert_success, run_python
from sublayers._runtime import config
from sublayers._runtime.dispatch import disk_cache, first_use_timing
from sublayers._runtime.hardware import get_gpu, simulate_gpu
from sublayers._tools import comparing
from sublayers._tools.comparing.difference import compute_relative_difference
from sublayers._tools.comparing.report import Comparison, Measurement

pytestmark = pytest.mark.quick
TOKENS, WIDTH, HIDDEN = 48, 16, 64


class MLP(nn.Module):
    def __init__(self, act=nn.SiLU):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, HIDDEN) for _ in range(2))
        self.down_proj, self.act = nn.Linear(HIDDEN, WIDTH), act()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Net(nn.Module):
    def __init__(self, depth=4, call=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.call = nn.ModuleList(MLP() for _ in range(depth)), call
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(0.5)
        self.register_buffer("x", torch.randn(TOKENS, WIDTH))
        self.to(DEVICE)

    def forward(self):
        x = self.norm(self.x)
        for layer in self.layers:
            x = x + self.dropout(self.call(layer, x))
        return x


def train(model):
    output = model()
    output.square().mean().backward()
    return output


def get_state(model):
    return {
        "values": copy.deepcopy(model.state_dict()),
        "gradients": [None if p.grad is None else p.grad.clone() for p in model.parameters()],
        "random": [
            torch.get_rng_state(),
            hash(random.getstate()[1]),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ],
        "identities": [id(each) for each in (*model.parameters(), *model.buffers())],
        "modules": [
            (id(type(m)), m.training, hash(frozenset(vars(m))), len(m._forward_hooks))
            for m in model.modules()
        ],
    }


def test_metrics_of_a_training_step():
    with sublayers.use_backend("torch"):
        result = sublayers.compare(Net(depth=8), train, runs=3)
    hidden_bytes = TOKENS * HIDDEN * 4
    # Each layer saves 2 hidden-size tensors instead of 4; the one at work needs a few more.
    assert 12 <= (result.original.peak_bytes - result.patched.peak_bytes) / hidden_bytes <= 18
    assert result.original.median_ms > 0 < result.patched.median_ms
    assert max(result.difference, result.grad_difference) < 1e-5  # so dropout was off
    assert "layers.* (8 modules)\n    silu feed-forward\n    glu_ffn.forward ran torch: " in str(result)
    assert f"{result.patched.median_ms:.3f}" in str(result)


def test_options_reach_patch_and_a_patched_model_is_compared_with_its_original():
    unpatched, patched = Net(), Net()
    sublayers.patch(patched)
    with sublayers.use_backend("torch"):
        default = sublayers.compare(unpatched, train, runs=1)
        lean = sublayers.compare(patched, train, runs=1, recompute=True)
    assert lean.original.peak_bytes == default.original.peak_bytes
    assert lean.patched.peak_bytes < default.patched.peak_bytes


def test_time_and_memory_are_of_the_own_mode_and_the_difference_of_eval():
    modes = []
    sublayers.compare(Net(), lambda model: (modes.append(model.training), model())[1], runs=2)
    assert modes == 9 * [True] + 2 * [False]


def test_differences_are_relative_and_survive_zero_grad():
    def step(model):
        is_patched = type(model.layers[0]) is not MLP
        loss = model().sum()
        (loss * (1.5 if is_patched else 1)).backward()
        model.zero_grad()
        return loss * (1.25 if is_patched else 1)

    result = sublayers.compare(Net(), step, runs=1)
    assert (result.difference, result.grad_difference) == pytest.approx((0.25, 0.5), rel=1e-3)
    assert sublayers.compare(Net(), lambda model: model(), runs=1).grad_difference is None


@pytest.mark.parametrize(
    ("actual", "expected", "difference"),
    [
        ([3, -math.inf], [4, -math.inf], 0.25),
        ([0], [0], 0),
        ([], [], 0),
        ([1], [0], math.inf),
        ([1], [1, 1], math.inf),
        ([math.nan], [1], math.nan),
        ([1e30], [2e30], 0.5),
    ],
)
def test_relative_difference(actual, expected, difference):
    result = compute_relative_difference({0: torch.tensor(actual)}, {0: torch.tensor(expected)})
    assert result == pytest.approx(difference, nan_ok=True)


@pytest.mark.parametrize("failing_call", [None, 1, 2, 3, 5, 7, 9])
def test_the_model_is_left_as_it_was(failing_call):
    model, calls = Net(), []
    sublayers.patch(model.layers[1], recompute=True)
    model.layers[2].eval()
    train(model)
    model.layers[3].zero_grad()
    patch_state, before = dict(vars(model.layers[1])), get_state(model)

    def step(model):
        calls.append((random.random(), np.random.rand()))
        output = train(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.layers[0].up_proj.weight.data.mul_(0.5)
        model.layers[0].up_proj.bias.data = torch.ones(HIDDEN, device=DEVICE)
        model.x, model.cache = model.x + 1, output
        model.register_forward_hook(lambda *_: None)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return output

    if failing_call:
        with pytest.raises(KeyboardInterrupt):
            sublayers.compare(model, step, runs=1)
    else:
        assert sublayers.compare(model, step, runs=1).grad_difference < 1e-5
    torch.testing.assert_close(get_state(model), before, rtol=0, atol=0)
    assert all(value is patch_state[name] for name, value in vars(model.layers[1]).items())


class Trainer:
    """A head outside the model, a scheduler that steps first, and a loss scale that grows at each step."""

    def __init__(self, **adam_options):
        self.model, self.head = Net(depth=1), nn.Linear(WIDTH, 1, device=DEVICE)
        self.optimizers = [
            torch.optim.AdamW(self.model.parameters(), **adam_options),
            torch.optim.SGD(self.head.parameters(), lr=0.01, momentum=0.9),
        ]
        self.schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in self.optimizers]
        self.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4, growth_interval=1)

    def step(self, model):
        loss = self.head(model()).square().mean()
        self.scaler.scale(loss).backward()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            scheduler.step()
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("prior_step_count", [0, 2])
@pytest.mark.parametrize("adam_options", [{}, {"fused": True}], ids=str)
def test_training_continues_as_without_compare(adam_options, prior_step_count, raises):
    def run_training(uses_compare):
        trainer = Trainer(**adam_options)
        for _ in range(prior_step_count):
            trainer.step(trainer.model)
        if uses_compare and raises:
            with pytest.raises(ZeroDivisionError):
                sublayers.compare(trainer.model, lambda model: (trainer.step(model), 1 / 0))
        elif uses_compare:
            assert sublayers.compare(trainer.model, trainer.step, runs=1).grad_difference < 1e-5
        losses = [trainer.step(trainer.model) for _ in range(2)]
        states = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
        rates = [(scheduler.last_epoch, scheduler.get_last_lr()) for scheduler in trainer.schedulers]
        return losses, states, rates, trainer.scaler.state_dict()

    torch.testing.assert_close(run_training(True), run_training(False), rtol=0, atol=0)


def test_sparse_optimizer_state_is_restored():
    model, index = nn.Embedding(4, 2, sparse=True, device=DEVICE), torch.tensor([1], device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(model):
        (loss := model(index).sum()).backward()
        optimizer.step()
        return loss

    step(model)
    expected = optimizer.state[model.weight]["momentum_buffer"].to_dense()
    sublayers.compare(model, step, runs=1)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"].to_dense(), expected)


def test_optimizer_of_another_thread_is_not_restored():
    parameter = nn.Parameter(torch.zeros(()))
    parameter.grad, optimizer = torch.ones(()), torch.optim.SGD([parameter], lr=1)
    with ThreadPoolExecutor(1) as executor:
        sublayers.compare(Net(1), lambda model: executor.submit(optimizer.step).result() or model(), runs=1)
    assert parameter.item() == -9


def test_a_graph_made_before_still_differentiates():
    model = Net().eval()
    loss = model().sum()
    sublayers.compare(model, train, runs=1)
    loss.backward()
    assert model.layers[0].up_proj.weight.grad.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": len}, TypeError, "model must be a torch.nn.Module, got builtin"),
        ({"model": nn.LazyLinear(3)}, ValueError, "weight is lazy"),
        ({"model": nn.Linear(3, 3, device="meta")}, ValueError, "on the CPU or on CUDA devices, got meta"),
        ({"step": 3}, TypeError, "step must be a function of the model, got int"),
        (
            {"step": lambda model: None},
            TypeError,
            "step must return a tensor, such as the loss, got NoneType",
        ),
        ({"runs": 0}, ValueError, "runs must be at least 1, got 0"),
        ({"runs": 2.0}, TypeError, "runs must be an int, got float"),
        ({"recompte": True}, TypeError, "recompte"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sublayers.compare(**{"model": Net(), "step": lambda model: pytest.fail("it ran")} | change)


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x),
        lambda layer, x: layer.forward(x),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    ],
    ids=["direct", "forward", "checkpoint", "reentrant"],
)
def test_routes_give_each_module_its_own_ops_and_reasons(call):
    model = Net(call=call)
    model.layers[1].up_proj.register_forward_hook(lambda *_: None)
    model.layers[2].act.register_forward_hook(lambda *_: None)
    model.layers[3].act = nn.Softsign()
    model.layers.append(sublayers.nn.GLUFeedForward(WIDTH, HIDDEN).to(DEVICE))
    model.unused = MLP()
    with sublayers.use_backend("torch"):
        routes = sublayers.compare(model, train, runs=1).routes

    def get_passes(name):
        return [part.partition(": ")[0] for part in routes[name].split(" | ") if " ran " in part]

    assert list(routes) == [*(f"layers.{index}" for index in range(5)), "unused"]
    assert (
        get_passes("layers.0")
        == get_passes("layers.4")
        == ["glu_ffn.forward ran torch", "glu_ffn.backward ran torch"]
    )
    assert get_passes("layers.1") == ["glu.forward ran torch", "glu.backward ran torch"]
    assert "up_proj" in routes["layers.1"]
    assert routes["layers.2"].startswith("the original forward")
    assert "act is hooked" in routes["layers.2"]
    assert "patch skipped it: its activation, Softsign," in routes["layers.3"]
    assert routes["unused"].startswith("not called")


class Scaled(MLP):
    scale = None

    def forward(self, x):
        y = self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))
        return y if self.scale is None else y * self.scale


def test_routes_name_what_changed_after_patching():
    def step(model):
        model.layers[0].scale = 2.0
        return train(model)

    model = Net(depth=0)
    model.layers.append(Scaled().to(DEVICE))
    routes = sublayers.compare(model, step, runs=1).routes
    assert routes == {"layers.0": "the original forward, since its scale has changed"}


def test_routes_say_that_inference_on_a_cpu_cannot_gain():
    routes = sublayers.compare(Net(depth=1).cpu(), torch.no_grad()(lambda model: model()), runs=1).routes
    assert routes["layers.0"].startswith("the original forward, since no kernel runs on cpu")


def test_a_recurrent_layer_differentiates_without_its_dropout():
    model, seen = nn.Sequential(MLP(), nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5)).to(DEVICE), []

    def step(model):
        seen.append((model[1].training, model[1].dropout))
        output, _ = model(torch.ones(TOKENS, WIDTH, device=DEVICE))
        output.sum().backward()
        return output

    assert sublayers.compare(model, step, runs=1).grad_difference < 1e-4
    assert (seen[0], seen[-1], model[1].dropout) == ((True, 0.5), (True, 0.0), 0.5)


def test_a_step_that_fuses_nothing_claims_no_gain():
    model = Net(depth=1)
    model.layers[0].act.register_forward_hook(lambda *_: None)
    assert "Nothing was fused in this step" in str(sublayers.compare(model, train, runs=1))


@pytest.mark.parametrize(
    ("spread", "summary"),
    [(0, " (in one run, which may be noise),"), (3, " (within the spread),"), (1, ",")],
)
def test_the_summary_tells_a_gain_from_noise(spread, summary):
    result = Comparison(Measurement(6, spread, 200), Measurement(4, 0, 100), 0, None, {"mlp": "fused"})
    assert f"Patched, the step is 1.50x as fast{summary} with 50% of the peak." in str(result)


def test_routes_name_the_kernel():
    with sublayers.use_backend("triton"):
        route = sublayers.compare(Net(depth=1), train, runs=1).routes["layers.0"]
    assert "glu_ffn.forward ran triton/" in route
    assert "glu_ffn.backward ran triton/" in route


def test_routes_name_the_measured_winner_and_no_timed_step_includes_its_measurement(monkeypatch, tmp_path):
    events, measure_ms = [], comparing._measure_ms

    def measure_seconds(call, device, num_runs):
        events.append("candidate")
        return 3e-3 if len(events) % 2 else 1e-3  # the default is timed first

    monkeypatch.setenv("SUBLAYERS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_entries", {})
    monkeypatch.setattr(first_use_timing, "_spent_seconds", 0.0)
    monkeypatch.setattr(first_use_timing, "is_timed_device", lambda device: True)
    monkeypatch.setattr(first_use_timing, "measure_seconds", measure_seconds)
    monkeypatch.setattr(comparing, "_measure_ms", lambda *args: events.append("step") or measure_ms(*args))
    monkeypatch.setenv("SUBLAYERS_VERIFY", "0")
    with simulate_gpu(get_gpu(DEVICE), ("triton",)), config.override_config(measures=True):
        printed = str(sublayers.compare(Net(depth=1), train, runs=1))
    for name in ("forward", "backward"):
        assert re.search(rf"glu_ffn.{name} ran triton/\S+: measured 3.00x as fast as the default, ", printed)
    assert events[events.index("step") :] == ["step", "step"]


def test_the_example_of_the_docs_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/compare.md").read_text(), re.DOTALL)[1], names)
    assert names["result"].patched.peak_bytes < names["result"].original.peak_bytes


def test_importing_the_package_loads_no_optional_library():
    script = "import sys, sublayers; print(sorted({'transformers', 'timm', 'matplotlib'} & {*sys.modules}))"
    assert assert_success(run_python("-c", script)) == "[]\n"
