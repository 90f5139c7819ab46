"""Compares the driver arguments of a warm plan with those of Triton's own launcher.

`direct_launch.py each|all|mutated [FUNCTION...]`: each kernel once, all candidates on all samples, or with a
bug injected into the plans. Prints the kernels compared.
"""

import itertools
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stub_driver
from sublayers._runtime import compat, config
from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._runtime.launch import plan_cache
from sublayers._runtime.launch.codegen import LaunchCodegen
from sublayers._testing.harness import get_candidate_pairs, run_fwd_bwd
from sublayers._testing.registry import OPINFOS
from sublayers.triton_kernels import launch

all_storages = []  # stays allocated, so that a stale address is none of a later call's


class StorageRecorder(TorchDispatchMode):
    """Numbers a call's storages: its arguments', and then the others as they are made."""

    def __init__(self, arguments):
        super().__init__()
        self.starts = {}
        self.record_storages(arguments)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.record_storages(func(*args, **(kwargs or {})))

    def record_storages(self, values):
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor) and (storage := value.untyped_storage()).nbytes():
                self.starts.setdefault(storage.data_ptr(), storage.nbytes())
                all_storages.append(storage)
        return values

    def describe_address(self, word):
        value = int.from_bytes(word, "little")
        for index, (start, size) in enumerate(self.starts.items()):
            if start <= value < start + size:
                return f"storage {index} + {value - start}"
        return value


def record_launches(opinfo, sample):
    """The launches of a step on new tensors, with addresses in terms of those."""
    arguments = sample.make_arguments("cpu")
    with stub_driver.record_launches() as launches, StorageRecorder(arguments) as storages:
        run_fwd_bwd(opinfo.function, arguments)

    def split_words(parameter):
        return [
            storages.describe_address(parameter[start : start + 8]) for start in range(0, len(parameter), 8)
        ]

    return [each._replace(parameters=[*map(split_words, each.parameters)]) for each in launches]


def launch_with_triton(self):
    self.kernel[self.grid](**self.arguments)


def get_kernel_names(opinfo, sample):
    plan_cache.clear()
    with mock.patch.object(launch.TritonLaunch, "run", autospec=True) as run:
        run_fwd_bwd(opinfo.function, sample.make_arguments("cpu"))
    return {call.args[0].kernel.__name__ for call in run.call_args_list}


def compare_launches(opinfo, sample):
    plan_cache.clear()
    with mock.patch.object(launch.TritonLaunch, "run", launch_with_triton):
        expected = record_launches(opinfo, sample)
    record_launches(opinfo, sample)
    with mock.patch.object(launch.TritonLaunch, "run", side_effect=AssertionError("not a direct launch")):
        for _ in range(2):
            direct = record_launches(opinfo, sample)
            assert len(direct) == len(expected) > 0
            for actual_launch, expected_launch in zip(direct, expected, strict=True):
                assert actual_launch == expected_launch, (
                    f"the launches differ:\n{actual_launch}\n{expected_launch}"
                )
    assert {each.stream for each in expected} == {stub_driver.STREAM}


def main(extent, *functions):
    compared = set()
    if extent == "mutated":
        LaunchCodegen.format_address = lambda codegen, tensor: (
            f"{codegen._get_variable(tensor).name}.data_ptr()"
        )
    compat.is_observed = lambda: False  # `StorageRecorder` must not change the dispatch path
    torch.utils.deterministic.fill_uninitialized_memory = False
    for opinfo in map(OPINFOS.get, functions or OPINFOS):
        samples = [sample for sample in (opinfo.basic, *opinfo.samples) if not sample.slow]
        for sample, deterministic in itertools.product(samples, (False, True)):
            torch.use_deterministic_algorithms(deterministic)
            for pair in get_candidate_pairs(opinfo, sample.make_arguments("cpu"), "triton"):
                forward, backward = opinfo.op.passes
                forced = {forward.name: pair.forward, backward.name: pair.backward}
                with config.use_backend("triton"), config.force_candidates(forced):
                    names = get_kernel_names(opinfo, sample)
                    if names - compared or (names and extent == "all"):
                        compare_launches(opinfo, sample)
                        compared |= names
    print(*sorted(compared))


if __name__ == "__main__":
    with stub_driver.activate(KNOWN_GPUS[90], assemble=False):
        main(*sys.argv[1:])
