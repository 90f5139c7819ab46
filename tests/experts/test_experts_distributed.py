"""transformers' expert parallelism, and FSDP2, over gloo. The checks share one pair of processes."""

import sys

import pytest

import environment


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_get_the_gradients_of_one(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")  # its interface to parallelism is recent
    for printed in environment.run_two_ranks("experts_processes.py", tmp_path):
        assert "6 checks passed" in printed
