"""An integer tensor's synthetic values come from `make_random_index`, in the layout of the real one."""

from typing import NamedTuple

import pytest
import torch

from sublayers._runtime import checks
from sublayers._runtime.args import Activation, Index
from sublayers._runtime.dispatch import synthetic
from sublayers._runtime.dispatch.candidates import ForwardInputs, OpPass


class Lookup(NamedTuple):
    table: Activation
    rows: Index
    device = torch.device("cpu")

    def make_random_index(self, field, generator):
        return torch.randint(1, len(self.table), getattr(self, field).shape, generator=generator)


@pytest.mark.parametrize("strides", [(3, 1), (1, 40), (0, 1)])
def test_synthetic_index_is_valid_for_the_resized_call(strides):
    args = Lookup(torch.ones(100), torch.zeros(120, dtype=torch.int32).as_strided((40, 3), strides))
    random_args, _ = synthetic.make_random_inputs(
        OpPass("lookup", None, {}), ForwardInputs(args, False), {"table": (4,)}
    )
    assert (random_args.rows.dtype, random_args.rows.stride()) == (torch.int32, strides)
    assert {*random_args.rows.flatten().tolist()} <= {1, 2, 3}


def test_float_index_is_named():
    with pytest.raises(TypeError, match=r"rows must be torch.int32 or torch.int64, got torch.float32"):
        checks.check_index("rows", torch.ones(2), "table", torch.ones(2))
