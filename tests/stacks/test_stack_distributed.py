"""DDP, FSDP2 and tensor parallelism over gloo. The checks share one pair of processes, which are costly."""

import sys

import pytest

import environment


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_get_the_gradients_of_one(tmp_path):
    for library in ("timm", "transformers"):
        pytest.importorskip(library)
    for printed in environment.run_two_ranks("stack_processes.py", tmp_path):
        assert "13 checks passed" in printed
