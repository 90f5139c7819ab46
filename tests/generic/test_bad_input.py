"""Bad input gets an error that names it, before anything is launched."""

import pytest
import torch

import sublayers
from environment import DEVICE
from generic import parametrize_opinfos
from sublayers._testing.memory_checks import enable_memory_checks
from sublayers._testing.opinfo import get_float_tensors
from sublayers._testing.registry import OPINFOS

pytestmark = pytest.mark.quick


def assert_rejected(opinfo, arguments, error, message):
    random_state = torch.get_rng_state()
    with (
        sublayers.use_backend("triton"),
        enable_memory_checks() as launches,
        pytest.raises(error, match=message),
    ):
        opinfo.function(**arguments)
    assert not launches
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("opinfo", "bad"),
    [
        pytest.param(opinfo, bad, id=f"{opinfo.name}-{bad.name}")
        for opinfo in OPINFOS.values()
        for bad in opinfo.bad_inputs
    ],
)
def test_listed_bad_input(opinfo, bad):
    arguments = opinfo.basic.make_arguments(DEVICE)
    assert_rejected(opinfo, arguments | bad.change(arguments), bad.error, bad.message)


@parametrize_opinfos
def test_wrong_type_dtype_or_device(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE)
    for index, (name, tensor) in enumerate(get_float_tensors(arguments).items()):
        assert_rejected(opinfo, arguments | {name: [1.0]}, TypeError, f"{name} must be a tensor, got list")
        assert_rejected(
            opinfo, arguments | {name: tensor.int()}, TypeError, f"{name} must be float16.* got torch.int32"
        )
        assert_rejected(
            opinfo, arguments | {name: tensor.to_sparse()}, TypeError, f"{name} must be a dense tensor"
        )
        if index:
            other = torch.float16 if name == "expert_weight" else torch.float32  # routers compute in float32
            assert_rejected(
                opinfo, arguments | {name: tensor.to(other)}, TypeError, f"{name} must .* got {other}"
            )
            assert_rejected(
                opinfo, arguments | {name: tensor.to("meta")}, ValueError, f"{name} must be on .* got meta"
            )


@parametrize_opinfos
def test_forced_backend_does_not_fall_back(opinfo):
    assert_rejected(
        opinfo,
        opinfo.basic.make_arguments(DEVICE, torch.float64),
        RuntimeError,
        "'triton' .* got torch.float64",
    )
