"""The simulator fails on bugs that are inserted into compiled kernels."""

import pytest

from ptx_simulator import DeadlockError, MisalignedAccessError, OutOfBoundsError, RaceError
from sublayers._tools.comparator import Mismatch

pytestmark = [pytest.mark.quick, pytest.mark.compiles]

# Both pass unedited in test_ptx_ops.py.
CP_ASYNC_CASE = "glu_ffn_packed", "basic", 80
TMA_CASE = "glu_ffn", "silu-tiles", 90


def test_access_up_to_the_last_element_passes(call_in_worker):
    assert call_in_worker("ptx_probes:copy_elements", 100, load_count=100, store_count=100) == [*range(100)]


@pytest.mark.parametrize(("load_count", "store_count", "opcode"), [(101, 100, "ld"), (100, 101, "st")])
def test_access_one_element_out_of_bounds_is_detected(call_in_worker, load_count, store_count, opcode):
    with pytest.raises(OutOfBoundsError, match=rf"(?s)in no tensor.* {opcode}\.global"):
        call_in_worker("ptx_probes:copy_elements", 100, load_count, store_count)


@pytest.mark.parametrize(
    ("case", "pattern", "replacement", "error_type", "message"),
    [
        pytest.param(CP_ASYNC_CASE, r"bar\.sync\s+0;", "", RaceError, "no barrier", id="no-barrier-sm80"),
        pytest.param(TMA_CASE, r"bar\.sync\s+0;", "", RaceError, "no barrier", id="no-barrier-sm90"),
        pytest.param(CP_ASYNC_CASE, r"cp\.async\.wait_group.*;", "", Mismatch, "finite", id="no-copy-wait"),
        pytest.param(TMA_CASE, r"fence\.proxy\.async.*;", "", RaceError, "no fence", id="no-proxy-fence"),
        pytest.param(
            TMA_CASE, r"(wgmma\.wait_group\S*) \d", r"\1 9", RaceError, "in flight", id="late-wgmma-wait"
        ),
        pytest.param(
            TMA_CASE, r"(expect_tx.*, )\d+;", r"\g<1>16;", DeadlockError, "of 16 bytes", id="wrong-byte-count"
        ),
        pytest.param(
            CP_ASYNC_CASE, r"global_smem;", "global_smem+2;", MisalignedAccessError, "shared", id="misaligned"
        ),
        pytest.param(
            CP_ASYNC_CASE,
            r"global_smem;",
            "global_smem+65536;",
            OutOfBoundsError,
            "shared",
            id="shared-overrun",
        ),
    ],
)
def test_bug_in_ptx_is_detected(call_in_worker, case, pattern, replacement, error_type, message):
    with pytest.raises(error_type, match=message):
        call_in_worker("ptx_probes:check_edited_ptx", *case, pattern, replacement)
