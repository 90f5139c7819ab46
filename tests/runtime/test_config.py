"""`use_backend` and `autotune` are process-wide, and the newest block still open decides."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sublayers
from environment import assert_success, run_python
from sublayers._runtime import config

pytestmark = pytest.mark.quick


def test_unknown_backend_is_named():
    with pytest.raises(ValueError, match=r"one of 'auto', 'triton', 'cuda', 'torch', got 'Triton'"):
        sublayers.use_backend("Triton")


def test_backend_is_restored_after_an_error():
    with pytest.raises(RuntimeError, match="the 'cuda' backend cannot run"), sublayers.use_backend("cuda"):
        sublayers.glu(torch.ones(4), torch.ones(4))
    assert sublayers.glu(torch.zeros(4), torch.ones(4)).sum() == 0


def test_environment_variables():
    script = "from sublayers._runtime.config import current as c; print(c.backend, c.autotune)"
    assert (
        assert_success(run_python("-c", script, SUBLAYERS_BACKEND="torch", SUBLAYERS_AUTOTUNE="1"))
        == "torch True\n"
    )
    assert "SUBLAYERS_BACKEND must be one of" in run_python("-c", script, SUBLAYERS_BACKEND="fast").stderr


@pytest.mark.parametrize(
    ("first", "second", "field", "values"),
    [
        (
            lambda: sublayers.use_backend("torch"),
            lambda: sublayers.use_backend("triton"),
            "backend",
            ["torch", "triton", "triton", "auto"],
        ),
        (sublayers.autotune, sublayers.autotune, "autotune", [True, True, True, False]),
    ],
    ids=["use_backend", "autotune"],
)
def test_overlapping_blocks_of_two_threads_leave_the_setting_as_it_was(first, second, field, values):
    older, newer, seen = first(), second(), []
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for thread, action, *arguments in (
            (one, older.__enter__),
            (other, newer.__enter__),
            (one, older.__exit__, None, None, None),
            (other, newer.__exit__, None, None, None),
        ):
            thread.submit(action, *arguments).result()
            seen.append(getattr(config.current, field))
    assert seen == values
