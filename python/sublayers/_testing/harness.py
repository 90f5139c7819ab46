"""Runs a function on forced candidates, and compares its output and gradients with the reference's."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import config
from .._runtime.args import draw_seed
from .._runtime.dispatch.candidates import KERNEL_DTYPES, UnsupportedProblemError
from .._runtime.hardware import KNOWN_GPUS, Gpu, get_gpu, simulate_gpu
from .comparator import MismatchError, check_accuracy, check_emulation
from .memory_checks import enable_memory_checks
from .opinfo import Arguments, OpInfo, Sample, TensorFactory, get_float_tensors

Results = dict[str, Tensor]  # "output", and a gradient under each argument's name


class CandidatePair(NamedTuple):
    """A forward and a backward candidate of one backend."""

    opinfo: OpInfo
    backend: str
    forward: str
    backward: str
    gpu: Gpu

    @contextlib.contextmanager
    def activate(self) -> Iterator[list[str]]:
        """Force the two candidates, enable the memory checks, and yield the list of launches."""
        forward, backward = self.opinfo.op.passes
        forced = {forward.name: self.forward, backward.name: self.backward}
        with (
            simulate_gpu(self.gpu, config.current.simulated_backends),
            config.use_backend(self.backend),
            config.force_candidates(forced),
            enable_memory_checks() as launches,
        ):
            yield launches

    @property
    def pass_names(self) -> set[str]:
        return {f"forward {self.forward}", f"backward {self.backward}"}

    def __str__(self) -> str:
        return self.forward if self.forward == self.backward else f"{self.forward},{self.backward}"


def get_candidate_pairs(
    opinfo: OpInfo, arguments: Arguments, backend: str, all_gpus: bool = False
) -> list[CandidatePair]:
    """Enough pairs to run each candidate that `backend` has for these arguments once."""
    args = opinfo.make_args(arguments)
    local_gpu = get_gpu(args.device)
    if backend == "torch":
        return [CandidatePair(opinfo, backend, "torch", "torch", local_gpu)]
    other_gpus = [gpu._replace(num_sms=local_gpu.num_sms) for gpu in KNOWN_GPUS.values()]
    pairs: list[CandidatePair] = []
    for gpu in [local_gpu, *other_gpus] if all_gpus else [local_gpu]:
        try:
            forwards, backwards = (
                [candidate.name for candidate in op_pass.kernels[backend](args.get_problem(), gpu)]
                for op_pass in opinfo.op.passes
            )
        except UnsupportedProblemError:
            continue
        for index in range(max(len(forwards), len(backwards))):
            forward, backward = forwards[index % len(forwards)], backwards[index % len(backwards)]
            if all(forward != old.forward for old in pairs) or all(backward != old.backward for old in pairs):
                pairs.append(CandidatePair(opinfo, backend, forward, backward, gpu))
    return pairs


def make_test_matrix(
    opinfo: OpInfo, backend: str, device: torch.device, exhaustive: bool
) -> Iterator[tuple[Sample, torch.dtype, CandidatePair]]:
    """Every sample and candidate at least once; if `exhaustive`, their cross product with all dtypes.

    Each candidate also runs in float16, since bfloat16's rounding hides an error of a percent. On a CPU
    the candidates of all known architectures are included.
    """
    on_gpu = device.type == "cuda"
    includes_slow = exhaustive or on_gpu or backend == "torch"
    samples = [sample for sample in (opinfo.basic, *opinfo.samples) if includes_slow or not sample.slow]
    run_counts: collections.Counter[str] = collections.Counter()
    in_float16: set[str] = set()

    def get_pairs(sample: Sample, dtype: torch.dtype) -> list[CandidatePair]:
        return get_candidate_pairs(opinfo, sample.make_arguments(device, dtype), backend, all_gpus=not on_gpu)

    def record_case(
        sample: Sample, dtype: torch.dtype, pair: CandidatePair
    ) -> tuple[Sample, torch.dtype, CandidatePair]:
        run_counts[str(pair)] += 1
        if dtype == torch.float16:
            in_float16.update(pair.pass_names)
        return sample, dtype, pair

    for sample in samples:
        for dtype in KERNEL_DTYPES if exhaustive else (sample.dtype,):
            options = get_pairs(sample, dtype)
            if not exhaustive:
                unused = [pair for pair in options if not run_counts[str(pair)]]
                options = unused or sorted(options, key=lambda pair: run_counts[str(pair)])[:1]
            yield from (record_case(sample, dtype, pair) for pair in options)
    for sample in samples:
        for pair in get_pairs(sample, torch.float16) if sample.dtype == torch.bfloat16 else ():
            if not pair.pass_names <= in_float16:
                yield record_case(sample, torch.float16, pair)


def run_fwd_bwd(
    function: Callable[..., Tensor],
    arguments: Arguments,
    needs_grad: Collection[str] | None = None,
    grad: Tensor | None = None,
) -> Results:
    """The output and the gradients of `needs_grad` (default: all), under a fixed seed."""
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in get_float_tensors(arguments).items()
        if needs_grad is None or name in needs_grad
    }
    torch.manual_seed(0)
    output = function(**(arguments | leaves))
    if not leaves:
        return {"output": output}
    grad = make_grad_output(output) if grad is None else grad
    gradients = torch.autograd.grad(
        output, list(leaves.values()), grad.to(output.dtype), materialize_grads=True
    )
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def make_grad_output(output: Tensor) -> Tensor:
    """Random values that every dtype represents exactly, so that all runs get the same ones."""
    return TensorFactory(torch.bfloat16, output.device, seed=1).normal(*output.shape).half().to(output.dtype)


class Expected(NamedTuple):
    eager: Results
    exact: Results
    reduction: int
    is_emulated: bool = False  # whether `eager` emulates FP8

    def assert_close(self, results: Results) -> float:
        """Raise MismatchError unless all results are accurate; return the largest error-to-bound ratio."""
        ratios = [
            check_accuracy(name, result, self.eager[name], self.exact[name], self.reduction)
            for name, result in results.items()
        ]
        if self.is_emulated:
            ratios += [check_emulation(name, result, self.eager[name]) for name, result in results.items()]
        return max(ratios)


def compute_expected(
    opinfo: OpInfo,
    arguments: Arguments,
    grad: Tensor | None = None,
    needs_grad: Collection[str] | None = None,
) -> Expected:
    parameters = inspect.signature(opinfo.reference).parameters
    device = next(iter(get_float_tensors(arguments).values())).device

    def run_reference(**inputs: object) -> Tensor:
        rates = [rate for name, rate in arguments.items() if name.endswith("dropout_p")]
        inputs["seed"] = draw_seed(max(rates, default=0.0), device)
        return opinfo.reference(**{name: value for name, value in inputs.items() if name in parameters})

    fp64_arguments = arguments | {
        name: tensor.double() for name, tensor in get_float_tensors(arguments).items()
    }
    eager, exact = (
        run_fwd_bwd(run_reference, inputs, needs_grad, grad) for inputs in (arguments, fp64_arguments)
    )
    return Expected(eager, exact, opinfo.reduction(arguments), arguments.get("precision") is not None)


def run_pair(
    pair: CandidatePair,
    arguments: Arguments,
    needs_grad: Collection[str] | None = None,
    grad: Tensor | None = None,
) -> Results:
    """`run_fwd_bwd` on the pair's candidates; also checks that its backend's kernels ran."""
    with pair.activate() as launches:
        results = run_fwd_bwd(pair.opinfo.function, arguments, needs_grad, grad)
    expected = set() if pair.backend == "torch" else {pair.backend}
    backends = {name.partition("/")[0] for name in launches}
    if backends != expected and (backends or _has_work(pair.opinfo, arguments)):
        raise MismatchError(f"{pair} launched {launches}")
    return results


def _has_work(opinfo: OpInfo, arguments: Arguments) -> bool:
    has_elements = all(tensor.numel() for tensor in get_float_tensors(arguments).values())
    return has_elements and not opinfo.is_empty(opinfo.make_args(arguments))
