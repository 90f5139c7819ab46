"""Under `torch.jit.trace` and ONNX export every function runs its reference, in PyTorch's own ops."""

import io

import pytest
import torch

from environment import DEVICE
from generic import parametrize_opinfos
from sublayers._testing.harness import compute_expected, run_fwd_bwd
from sublayers._testing.registry import OPINFOS

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


class FunctionModule(torch.nn.Module):
    """A function of a sample's tensors alone."""

    def __init__(self, opinfo, arguments):
        super().__init__()
        self.function = opinfo.function
        self.names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
        self.options = {name: value for name, value in arguments.items() if name not in self.names}
        self.eval()

    def get_tensors(self, arguments):
        return tuple(arguments[name] for name in self.names)

    def forward(self, *tensors):
        return self.function(**dict(zip(self.names, tensors, strict=True)), **self.options)


def parametrize_samples(*, basic_in_full=False):
    return pytest.mark.parametrize(
        ("opinfo", "sample"),
        [
            pytest.param(
                opinfo,
                sample,
                id=f"{opinfo.name}-{sample.name}",
                marks=[pytest.mark.full] * (basic_in_full or sample is not opinfo.basic),
            )
            for opinfo in OPINFOS.values()
            for sample in dict.fromkeys((opinfo.basic, *opinfo.samples))
            if not sample.slow
        ],
    )


def trace_and_reload(module, arguments):
    # On other values than the test's, which the trace must not hold.
    placeholders = tuple(torch.zeros_like(tensor) for tensor in module.get_tensors(arguments))
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, placeholders, check_trace=False), file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.torchscript
@parametrize_opinfos
def test_a_trace_is_saved_and_trains(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE, torch.float32)
    module = FunctionModule(opinfo, arguments)
    traced = trace_and_reload(module, arguments)
    assert "sublayers::" not in str(traced.inlined_graph)
    compute_expected(opinfo, arguments).assert_close(
        run_fwd_bwd(lambda **inputs: traced(*module.get_tensors(inputs)), arguments)
    )


@pytest.mark.torchscript
@parametrize_opinfos
def test_a_trace_of_each_sample_gives_its_output_and_dropout(opinfo):
    for sample in (sample for sample in opinfo.samples if not sample.slow):
        arguments = sample.make_arguments(DEVICE, torch.float64)
        module, outputs = FunctionModule(opinfo, arguments), []
        for function in (trace_and_reload(module, arguments), module):
            torch.manual_seed(0)
            outputs.append({sample.name: function(*module.get_tensors(arguments))})
        torch.testing.assert_close(*outputs, equal_nan=True)


def assert_same_in_onnx(opinfo, sample, path, **options):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    pytest.importorskip("onnxscript")
    arguments = sample.make_arguments("cpu", torch.float32)
    arguments |= {name: 0.0 for name in arguments if name.endswith("dropout_p")}  # ONNX serves inference.
    module = FunctionModule(opinfo, arguments)
    tensors = module.get_tensors(arguments)
    if not all(tensor.numel() for tensor in tensors):
        pytest.skip("ONNX reads a size of 0 as 'unchanged', and PyTorch's exporter divides by it")
    if any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in tensors):
        pytest.skip("opset 18 has no FP8 types")
    if "norm_weight" in arguments and tensors[0].mean() > 50:
        pytest.skip("this sample tests a norm's rounding, which in ONNX is the runtime's")
    torch.onnx.export(module, tensors, path, input_names=module.names, opset_version=18, **options)
    graph = evaluator(str(path))
    (output,) = graph.run(None, {name: arguments[name].numpy() for name in graph.input_names})
    torch.testing.assert_close(torch.tensor(output), module(*tensors), rtol=1e-4, atol=1e-4, equal_nan=True)


@parametrize_samples()
def test_onnx_by_tracing(opinfo, sample, tmp_path):
    assert_same_in_onnx(opinfo, sample, tmp_path / "function.onnx", dynamo=False)


@parametrize_samples(basic_in_full=True)
def test_onnx_by_export(opinfo, sample, tmp_path):
    options = {"dynamo": True, "external_data": False, "verbose": False}
    assert_same_in_onnx(opinfo, sample, tmp_path / "function.onnx", **options)
