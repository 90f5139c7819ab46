"""Runs the ops through the PTX simulator, and compares their results with the reference's.

Import this only in the process of `ptx_worker`: the stub driver cannot share one with Triton's interpreter.
"""

import contextlib
import itertools
from typing import NamedTuple

import torch
import triton.language as tl

import machine_code
from fp8_quantizer import assert_quantizers_agree, make_quantizer_inputs
from ptx_simulator.driver import simulate_launches
from sublayers._ops.fp8.precision import MIN_FP8_ARCH
from sublayers._runtime.hardware import KNOWN_GPUS, Gpu, simulate_gpu
from sublayers._runtime.launch.hooks import TritonLaunchEvent, register_hook
from sublayers._testing import harness
from sublayers._testing.opinfo import Sample
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench import cases, clamped_attention
from sublayers._tools.bench.case import Case

# With so few SMs, small problems select the persistent kernels and iterate their loops.
REDUCED_SM_COUNT = 3
# Inference is planned first, so that no backward pass is simulated only for the kernels of its forward.
MODES = INFERENCE, TRAINING, DETERMINISTIC_TRAINING = "inference", "training", "deterministic training"

# Problems that launch the benchmark cases' kernels, small enough to simulate. Each has a partial tile, and
# more steps in its main loop than the pipeline has stages. Their names have the syntax of `bench --case`.
REDUCED_SHAPES = {
    "glu": ["40x2064"],
    "glu_packed": ["40x2730"],
    "glu_ffn": ["272x336x400", "272x336x412"],
    "glu_ffn_packed": ["272x336x400"],
    "lora_gate": ["144x336x656x16", "dropout-144x336x656x16", "144x336x656x64"],
    "glu_experts": [
        "1040x112x48x128x8",  # short loops, because each of the 128 experts needs its own tiles
        "lora-1040x112x48x128x8",
        "gptoss-528x208x112x32x4",
        "528x336x336x8x2",
        "9x656x144x128x8",
        "gptoss-9x656x144x32x4",
        *(f"{options}{tokens}x1040x48x16x8" for options in ("", "fp8-") for tokens in (1, 5)),
        *(f"{options}gptoss-{tokens}x1056x96x8x4" for options in ("", "mxfp4-") for tokens in (1, 5)),
        "fp8-lora-1040x208x48x128x8",
        "mxfp4-lora-gptoss-528x224x96x32x4",
        "16x656x144x8x2",
    ],
    "expert_linear": ["1040x112x112x128x8"],
    "token_matmul": ["2x196x144", "causal-toeplitz-1x1152x144"],
    # The channels are constants only in the norms, which the short sequences launch.
    "token_mlp": ["2x196x144x144", "2x49x144x208", "1x256x144x528", "1x18x768x16", "1x18x1280x16"],
    "spatial_gate": [
        "2x196x768",
        "gelu-2x196x768",
        "toeplitz-1x512x144",
        "toeplitz-1x48x1536",
        "1x1152x144",
        "causal-toeplitz-1x1152x144",
    ],
    "rel_attention": [
        "1x2x336x336x64",
        "1x2x336x336x128",
        "causal-1x1x128x1176x128",
    ],
    "rel_attention_varlen": ["2x16x200x64"],  # the row stride is a constant, so the heads are the benchmark's
}


def get_reduced_samples(op_name):
    samples = [cases.make_case(op_name, shape).sample for shape in REDUCED_SHAPES[op_name]]
    if op_name == "rel_attention":
        samples += [
            clamped_attention._make_case(name, 1, 2, 336).sample for name in clamped_attention.TABLE_SPECS
        ]
    return samples


def get_gpu(arch):
    return KNOWN_GPUS[arch]._replace(num_sms=REDUCED_SM_COUNT)


def format_specialization(jit_function, arguments):
    """Names a compiled kernel by its constants, options and pointer types. Run-time integers are left out."""

    def format_value(value, is_constexpr=False):
        if isinstance(value, tuple):
            return f"({', '.join(format_value(item, is_constexpr) for item in value)})"
        if isinstance(value, torch.Tensor):
            return str(value.dtype)
        if hasattr(value, "block_shape"):
            return f"descriptor{value.block_shape}"
        return repr(value) if is_constexpr or value is None or isinstance(value, tl.constexpr) else "_"

    runtime_names = {"grid", *(param.name for param in jit_function.params if not param.is_constexpr)}
    fields = [
        f"{name}={format_value(value, is_constexpr=name not in runtime_names)}"
        for name, value in arguments.items()
    ]
    return f"{jit_function.__name__}({', '.join(fields)})"


@contextlib.contextmanager
def set_determinism(mode):
    torch.use_deterministic_algorithms(mode == DETERMINISTIC_TRAINING)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def trace_specializations(direction, candidate, gpu):
    """The kernels that `candidate` launches. `direction` has meta tensors, so nothing is compiled."""
    requests = []
    with (
        register_hook(TritonLaunchEvent, requests.append),
        simulate_gpu(gpu),
    ):
        candidate.run(*direction.arguments)
    return set(itertools.starmap(format_specialization, requests))


def get_directions(op_name, sample, mode):
    """Forward, and for training backward too."""
    case = Case(op_name, sample, {}, directions=("forward" if mode == INFERENCE else "train",))
    return list(machine_code.make_pass_cases(case, sample.dtype))


def trace_default_candidates(op_name, sample, mode, gpu):
    """The kernels that a call launches, by default or with the Triton backend forced."""
    kernels = set()
    with set_determinism(mode):
        for direction, backend in itertools.product(
            get_directions(op_name, sample, mode), ("auto", "triton")
        ):
            if (candidate := direction.select_candidate(gpu, backend)).name.startswith("triton/"):
                kernels |= trace_specializations(direction, candidate, gpu)
    return kernels


def trace_all_candidates(op_name, sample, mode, gpu):
    """For each direction, the kernels of each Triton candidate by its name."""
    with set_determinism(mode):
        return [
            {
                candidate.name: trace_specializations(direction, candidate, gpu)
                for candidate in machine_code.get_triton_candidates(
                    direction.op_pass, direction.arguments[0], gpu
                )
            }
            for direction in get_directions(op_name, sample, mode)
        ]


def get_default_specializations(op_name, arch):
    """Maps each kernel that the op's benchmark cases launch by default to the name of one such case."""
    return {
        kernel: case.sample.name
        for case in cases.get_all_cases(small=False)
        if case.op == op_name
        for mode in (MODES if "train" in case.directions else (INFERENCE,))
        for kernel in trace_default_candidates(op_name, case.sample, mode, KNOWN_GPUS[arch])
    }


class Call(NamedTuple):
    op_name: str
    sample: Sample
    mode: str
    gpu: Gpu
    candidate_names: list[str]  # for forward, and for training backward too


def check_call(call, edit_ptx=None):
    """Simulates `call`, checks its output and gradients, and returns the kernels that were executed."""
    opinfo, arguments = OPINFOS[call.op_name], call.sample.make_arguments("cpu")
    pair = harness.CandidatePair(
        opinfo, "triton", call.candidate_names[0], call.candidate_names[-1], call.gpu
    )
    needs_grad = () if call.mode == INFERENCE else None
    try:
        with set_determinism(call.mode), simulate_launches(call.gpu, edit_ptx) as launches:
            results = harness.run_pair(pair, arguments, needs_grad)
        harness.compute_expected(opinfo, arguments, needs_grad=needs_grad).assert_close(results)
    except Exception as error:
        error.add_note(
            f"in {call.op_name}, sample {call.sample.name}, {call.mode} on sm_{call.gpu.arch} with {pair}"
        )
        raise
    return set(itertools.starmap(format_specialization, launches))


def get_samples(op_name):
    opinfo = OPINFOS[op_name]
    return {"basic": opinfo.basic, **{sample.name: sample for sample in opinfo.samples if not sample.slow}}


def check_sample(op_name, sample_name, arch, mode=TRAINING, edit_ptx=None):
    """`check_call` for one of the op's samples, with the default Triton candidates."""
    sample, gpu = get_samples(op_name)[sample_name], get_gpu(arch)
    names = [
        direction.select_candidate(gpu, "triton").name for direction in get_directions(op_name, sample, mode)
    ]
    return check_call(Call(op_name, sample, mode, gpu, names), edit_ptx)


def check_fp8_quantizer(dtype_name, arch):
    """The comparator's bound for FP8 is wide, so this compares bits. Returns the executed kernels."""
    with simulate_launches(get_gpu(arch)) as launches:
        for name in ("rows", "two-rows", "two-transposed"):
            assert_quantizers_agree(make_quantizer_inputs(name, getattr(torch, dtype_name), "cpu"))
    return set(itertools.starmap(format_specialization, launches))


def plan_default_kernels(op_name, arch):
    """Greedily chooses calls on the reduced shapes that launch the default kernels.

    Returns the calls, and the part of `get_default_specializations` that none of them launches.
    """
    calls, missing = [], get_default_specializations(op_name, arch)
    gpus = get_gpu(arch), KNOWN_GPUS[arch]  # split attention runs only where SMs would be idle
    for mode, gpu, sample in itertools.product(MODES, gpus, get_reduced_samples(op_name)):
        kernels_by_direction = trace_all_candidates(op_name, sample, mode, gpu)
        while True:
            choices = [_choose_candidate(kernels, missing.keys()) for kernels in kernels_by_direction]
            covered = set().union(*(kernels for _, kernels in choices))
            if not covered:
                break
            calls.append(Call(op_name, sample, mode, gpu, [name for name, _ in choices]))
            missing = {kernel: case_name for kernel, case_name in missing.items() if kernel not in covered}
    return calls, missing


def _choose_candidate(kernels_by_candidate, missing_kernels):
    """The name of the candidate that launches most of `missing_kernels`, and those that it launches."""
    overlaps = [(name, kernels & missing_kernels) for name, kernels in kernels_by_candidate.items()]
    return max(overlaps, key=lambda overlap: len(overlap[1]))


def check_default_kernels(op_name, arch):
    """Checks the planned calls, and returns the kernels that were executed."""
    calls, _ = plan_default_kernels(op_name, arch)
    return set().union(*map(check_call, calls))


def get_unplanned_kernels(op_name, arch):
    _, missing = plan_default_kernels(op_name, arch)
    return missing


def get_launched_kernel_names(archs):
    """The JIT functions that `check_default_kernels` and `check_sample` launch, over all ops and samples."""
    kernels = set()
    for op_name, arch in itertools.product(OPINFOS, archs):
        kernels.update(get_default_specializations(op_name, arch))
        for sample in get_samples(op_name).values():
            if arch < MIN_FP8_ARCH and "precision" in sample.make_arguments("meta"):
                continue
            kernels |= trace_default_candidates(op_name, sample, TRAINING, get_gpu(arch))
    return {kernel.partition("(")[0] for kernel in kernels}
