"""Compiles the launches of generated problems with Triton: `front_end.py front|whole N FUNCTION...`.

The compiler rejects some of what the interpreter runs, such as None in a tuple or a size that arrives as
the constant 1. Nearly all of that shows in its front end, which is quick; "whole" compiles to the end.
"""

import contextlib
import sys
import tempfile
import warnings
from unittest import mock

import hypothesis
import torch
import triton
from hypothesis import strategies as st
from triton.backends.nvidia.compiler import CUDABackend

import sass
from machine_code import CompilingDriver
from strategies import ARGUMENTS, SEEDED, materialize_arguments
from sublayers._runtime.dispatch.candidates import KERNEL_DTYPES
from sublayers._runtime.hardware import KNOWN_GPUS, simulate_gpu
from sublayers._runtime.launch import hooks
from sublayers._testing.opinfo import TensorFactory, get_float_tensors
from sublayers._testing.registry import OPINFOS

stage, examples, *functions = sys.argv[1:]
original_compile, compiled = triton.compiler.compile, []


class StopCompilation(Exception):
    pass


def compile_kernel(source, target, **options):
    compiled.append(source.name)
    if stage == "whole":
        kernel = original_compile(source, target, **options)
        assert kernel.metadata.shared <= KNOWN_GPUS[target.arch].shared_bytes, kernel.metadata
        with tempfile.NamedTemporaryFile(buffering=0) as cubin:
            cubin.write(kernel.asm["cubin"])
            assert not next(sass.analyze_cubin(cubin.name))["wgmma_hazards"], source.name
        return kernel
    with (
        contextlib.suppress(StopCompilation),
        mock.patch.object(CUDABackend, "make_ttgir", side_effect=StopCompilation),
    ):
        original_compile(source, target, **options)
    return source


@hypothesis.settings(SEEDED, max_examples=int(examples))
@hypothesis.given(
    dtype=st.sampled_from(KERNEL_DTYPES), arch=st.sampled_from([90, 90, 80, 120]), data=st.data()
)
def compile_generated(name, dtype, arch, data):
    op, specs = OPINFOS[name].op, data.draw(ARGUMENTS[name])
    triton.runtime.driver.set_active(CompilingDriver(arch))
    torch.use_deterministic_algorithms(data.draw(st.booleans(), label="deterministic"))
    torch.backends.cuda.matmul.fp32_precision = data.draw(st.sampled_from(["tf32", "ieee"]))
    args = OPINFOS[name].make_args(materialize_arguments(specs, TensorFactory(dtype, "meta")))
    fields = [*get_float_tensors(args._asdict())]
    needs_grad = data.draw(
        st.just(fields) | st.lists(st.sampled_from(fields), min_size=1, unique=True), label="needs"
    )
    backward = OPINFOS[name].make_backward_inputs(args)._replace(needs_grad=tuple(needs_grad))[1:]
    with simulate_gpu(KNOWN_GPUS[arch]):
        for op_pass, rest in zip(
            op.passes, [(data.draw(st.booleans(), label="save"),), backward], strict=True
        ):
            candidates = op_pass.kernels["triton"](args.get_problem(), KNOWN_GPUS[arch])
            candidates[data.draw(st.integers(0, 59)) % len(candidates)].run(args, *rest)


def compile_empty_batch(opinfo):
    """The interpreter never enters a loop over no tokens, but the compiler reads it."""
    arguments = opinfo.basic.make_arguments(torch.device("meta"))
    arguments |= {name: arguments[name][:0] for name in opinfo.batched if arguments.get(name) is not None}
    args, op = opinfo.make_args(arguments), opinfo.op
    backward = opinfo.make_backward_inputs(args)[1:]
    triton.runtime.driver.set_active(CompilingDriver(90))
    with simulate_gpu(KNOWN_GPUS[90]):
        for op_pass, rest in zip(op.passes, [(True,), backward], strict=True):
            for candidate in op_pass.kernels["triton"](args.get_problem(), KNOWN_GPUS[90]):
                candidate.run(args, *rest)


warnings.filterwarnings("error", module=r"triton\.")
triton.compiler.compile = compile_kernel
hooks.registered.append((hooks.TritonLaunchEvent, lambda event: event.kernel.warmup(**event.arguments)))
for name in functions:
    compiled.clear()
    compile_generated(name)
    compile_empty_batch(OPINFOS[name])
    print(name, len(compiled), flush=True)
