"""Which candidate runs: by default, when forced, and after measuring with a fake clock."""

import json
import logging

import pytest
import torch

import sublayers
from environment import DEVICE
from sublayers._ops.glu.args import GateArgs
from sublayers._runtime.config import BackendConfig, override_config
from sublayers._runtime.dispatch import backends, disk_cache, selection, timing
from sublayers._runtime.dispatch.candidates import Candidate, ForwardInputs, OpPass
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing.harness import compute_expected, run_fwd_bwd
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import TensorFactory
from sublayers._testing.registry import OPINFOS

pytestmark = pytest.mark.quick


def get_default_name(tokens, width, hidden, dtype=torch.bfloat16):
    factory = TensorFactory(dtype, "meta")
    weights = {"w_gate": factory.weight(hidden, width), "w_up": factory.weight(hidden, width)}
    args = OPINFOS["glu_ffn"].make_args(
        {"x": factory.normal(tokens, width), "w_down": factory.weight(width, hidden)} | weights
    )
    ranked = selection._rank_candidates.__wrapped__  # the cache must not remember a simulated GPU
    op_pass, device = OPINFOS["glu_ffn"].op.forward, torch.device("cuda", 0)
    return ranked(op_pass, args.get_problem(), "auto", device, KNOWN_GPUS[90], ())[0][0].name


def test_defaults_on_an_h100(monkeypatch):
    monkeypatch.setattr(backends, "get_unsupported_reason", lambda backend, device: None)
    assert get_default_name(16384, 768, 2048).startswith("triton/tma")
    assert get_default_name(8192, 4096, 14336) == "cuda/cublas+gate"
    assert get_default_name(8, 4096, 14336) == "cuda/decode"
    assert get_default_name(64, 512, 1376).startswith("triton/pointer")
    assert get_default_name(16384, 768, 2048, torch.float64) == "torch"
    monkeypatch.setattr(
        backends, "get_unsupported_reason", lambda backend, device: "absent" if backend == "cuda" else None
    )
    assert get_default_name(8, 4096, 14336) == "triton/cublas+gate"


def test_logger_says_what_ran_and_why(caplog):
    with caplog.at_level(logging.DEBUG, logger="sublayers"), enable_memory_checks() as launches:
        sublayers.glu(torch.ones(4), torch.ones(4))
    assert not launches
    assert caplog.messages[0].startswith("glu.forward runs torch for")
    assert caplog.messages[0].endswith("the tensors are not on a GPU")


class FakePass:
    """A pass whose candidates compute the gate, and take as long as their names say."""

    def __init__(self, monkeypatch, directory):
        self.directory, self.runs, self.num_timed = directory, [], 0
        self.names = ["triton/3", "triton/1", "triton/2"]
        kernels = {"triton": lambda problem, gpu: [self.make_candidate(name) for name in self.names]}
        self.op_pass = OpPass("fake.forward", OPINFOS["glu"].op.forward.torch, kernels)
        monkeypatch.setenv("SUBLAYERS_CACHE_DIR", str(directory))
        monkeypatch.setattr(disk_cache, "_entries", {})
        monkeypatch.setattr(timing, "measure_time", self.measure_time)

    def make_candidate(self, name):
        def run(args, save):
            self.runs.append(name)
            if "broken" in name:
                raise RuntimeError("does not compile")
            return [result + ("wrong" in name) for result in self.op_pass.torch(args, save)]

        return Candidate(name, run)

    def measure_time(self, function, device, runs):
        function()
        self.num_timed += 1
        return timing.Timing(float(self.runs[-1][-1]), 0.0)

    def select(self, autotune, rows=10, dtype=torch.float32):
        gate = torch.ones(rows, 8, dtype=dtype, device=DEVICE)
        selection.select_and_run(
            self.op_pass,
            BackendConfig("triton", autotune),
            ForwardInputs(GateArgs(gate, gate, "silu", True), False),
        )
        return self.runs[-1]

    def restart(self):
        disk_cache._entries.clear()
        selection._orders.clear()


@pytest.fixture
def fake(monkeypatch, tmp_path):
    with override_config(measures=True):
        yield FakePass(monkeypatch, tmp_path / "cache")


def test_fastest_is_stored_and_used_by_later_processes(fake):
    assert fake.select(autotune=False) == "triton/3"
    assert fake.num_timed == 0
    assert fake.select(autotune=True) == "triton/1"
    fake.restart()
    assert fake.select(autotune=False) == fake.select(autotune=True, rows=15) == "triton/1"
    assert fake.num_timed == 3
    assert fake.select(autotune=False, rows=17) == fake.select(False, dtype=torch.float16) == "triton/3"


def test_failing_and_wrong_candidates_are_dropped(fake):
    fake.names += ["triton/broken0", "triton/wrong0"]
    with pytest.warns(UserWarning, match="autotune drops") as warned:
        assert fake.select(autotune=True) == "triton/1"
    assert "broken0 for fake.forward: does not compile" in str(warned[0].message)
    assert "wrong0 for fake.forward: result 0: L2 error" in str(warned[1].message)


def test_too_little_memory_to_measure_costs_only_time(fake, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing, "measure_time", raise_out_of_memory)
    with pytest.warns(UserWarning, match="too little memory to measure fake.forward"):
        assert fake.select(autotune=True) == "triton/3"
    assert not fake.directory.exists()


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\xfe{", b"[]", b'{"fastest": "triton/gone"}', b'{"fastest": null}', b"[" * 100_000],
    ids=range(6),
)
def test_damaged_cache_costs_only_time(fake, damage):
    fake.select(autotune=True)
    (entry,) = fake.directory.iterdir()
    entry.write_bytes(damage)
    fake.restart()
    assert fake.select(autotune=False) == "triton/3"
    assert fake.select(autotune=True) == json.loads(entry.read_text())["fastest"] == "triton/1"


def test_unwritable_cache_costs_only_time(fake, caplog):
    fake.directory.write_text("a file where the directory should be")
    assert fake.select(autotune=True) == fake.select(autotune=True) == "triton/1"
    assert fake.num_timed == 3
    assert "cannot store a measurement" in caplog.text


@pytest.mark.parametrize("opinfo", OPINFOS.values(), ids=OPINFOS)
def test_autotune_drops_no_real_candidate_and_leaves_the_generator_alone(opinfo, fake, monkeypatch, recwarn):
    monkeypatch.setattr(timing, "measure_time", lambda *_: timing.Timing(1.0, 0.0))
    arguments = opinfo.basic.make_arguments(DEVICE)
    with sublayers.use_backend("triton"), sublayers.autotune():
        results = run_fwd_bwd(opinfo.function, arguments)
    after = torch.get_rng_state()
    assert torch.equal(after, torch.manual_seed(0).get_state())
    assert not [warning for warning in recwarn if "autotune" in str(warning.message)]
    compute_expected(opinfo, arguments).assert_close(results)
