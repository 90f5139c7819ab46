"""`torch.func`, batched gradients and higher derivatives: the correct result, or a clear error."""

import pytest
import torch
from torch.autograd import forward_ad

import sublayers
from environment import DEVICE
from generic import parametrize_opinfos
from stacks import (
    MODEL_CASES,
    assert_close,
    compute_loss,
    expect_kernels,
    make_batch,
    parametrize_cases,
    parametrize_tested_backend,
    run_step,
    use_pytorch,
)
from sublayers._testing.harness import compute_expected, make_grad_output, run_fwd_bwd
from sublayers._testing.opinfo import get_float_tensors

pytestmark = pytest.mark.quick


def make_float_function(opinfo, dtype=None):
    arguments = opinfo.basic.make_arguments(DEVICE, dtype)
    return lambda floats: opinfo.function(**arguments | floats), get_float_tensors(arguments), arguments


@parametrize_opinfos
@parametrize_tested_backend
def test_vjp_under_vmap_with_every_tensor_batched(opinfo):
    """Masks and weights too, along an axis that is not the first."""
    first = opinfo.basic.make_arguments(DEVICE)
    tensors = {name: value for name, value in first.items() if isinstance(value, torch.Tensor)}
    second = first | {name: tensor.flip(-1) for name, tensor in tensors.items() if name != "cu_seqlens"}
    grad = make_grad_output(opinfo.function(**first))

    def run_vjp(inputs):
        output, vjp = torch.func.vjp(
            lambda x: opinfo.function(**first | inputs | x), get_float_tensors(inputs)
        )
        return {"output": output, **vjp(grad)[0]}

    with expect_kernels():
        both = torch.vmap(run_vjp, 1)({name: torch.stack((first[name], second[name]), 1) for name in tensors})
    for index, arguments in enumerate((first, second)):
        compute_expected(opinfo, arguments).assert_close(
            {name: result[index] for name, result in both.items()}
        )


@parametrize_opinfos
def test_backward_through_vmap(opinfo):
    _, floats, arguments = make_float_function(opinfo)
    name = next(iter(floats))

    def run_vmapped(**inputs):
        return torch.vmap(lambda x: opinfo.function(**inputs | {name: x}))(inputs[name][None])[0]

    compute_expected(opinfo, arguments).assert_close(run_fwd_bwd(run_vmapped, arguments))


@parametrize_cases(MODEL_CASES)
@parametrize_tested_backend
def test_gradients_of_each_sample(case):
    (model, original), x = case.build_pair(), make_batch()

    def loss(parameters, sample):
        return compute_loss(torch.func.functional_call(model, parameters, sample[None]))

    with expect_kernels():
        gradients = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    for index in range(len(x)):
        with use_pytorch():
            expected = run_step(original, x[index, None])
        for name in expected.keys() - {"input", "output"}:
            assert_close(gradients[name][index], expected[name])


@parametrize_tested_backend
def test_language_model_takes_batched_tokens():
    sizes = {"width": 16, "heads": 1, "hidden": 12, "vocab_size": 8, "device": DEVICE}
    model = sublayers.models.create("sandwich", order="sf", feed_forward="swiglu", **sizes).eval()
    tokens = torch.arange(8, device=DEVICE).view(2, 4)
    with expect_kernels():
        assert_close(torch.vmap(model)(tokens[:, None])[:, 0], model(tokens))


@parametrize_tested_backend
def test_vmap_draws_dropout_as_it_is_told():
    module, x = MODEL_CASES["SwiGLU"].build_original(0.5), make_batch(1).expand(2, -1, -1)
    with expect_kernels():
        assert torch.equal(*torch.vmap(module, randomness="same")(x))
        assert not torch.equal(*torch.vmap(module, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(module)(x)


def test_vmap_over_nothing_is_rejected():
    with pytest.raises(ValueError, match=r"sublayers::glu .* got 0"):
        torch.vmap(sublayers.glu)(make_batch(0), make_batch(0))


@pytest.fixture(params=["eager", "Function", "exported", "strictly exported"])
def gate(request):
    """One function of a vector by each way into an op, the same in PyTorch, and a vector."""

    class Gate(torch.nn.Module):
        def forward(self, x):
            function = sublayers.GLUFunction.apply if request.param == "Function" else sublayers.glu
            return function(x, x.flip(0)) + x**3  # The sum would hide a missing term.

    module, x = Gate(), make_batch()[0, 0, :3]
    if "exported" in request.param:
        module = torch.export.export(module, (x,), strict="strictly" in request.param).module()
    return module, lambda x: x * x.sigmoid() * x.flip(0) + x**3, x


def wrap_with_sum(function):
    return lambda x: function(x).sum()


def compute_jacobian_by_vmap(function, x):
    output = function(x := x.detach().requires_grad_())
    rows = torch.eye(len(x), device=x.device)
    return torch.vmap(lambda row: torch.autograd.grad(output, x, row, retain_graph=True)[0])(rows)


def run_dual_input(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def run_dual_gradient(function, x):
    output = function(x := x.detach().requires_grad_())
    return run_dual_input(lambda grad: torch.autograd.grad(output, x, grad)[0], x.detach())


def run_gradient_penalty(function, x):
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


SUPPORTED = {
    "grad": lambda f, x: torch.func.grad(wrap_with_sum(f))(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "vmap of vmap": lambda f, x: torch.vmap(torch.vmap(f))(torch.stack((x, -x))[None]),
    "grad of vmap": lambda f, x: torch.func.grad(wrap_with_sum(torch.vmap(f)))(torch.stack((x, -x))),
    "vmap of autograd.grad": compute_jacobian_by_vmap,
    "jvp past the op": lambda f, x: torch.func.jvp(lambda y: y * f(x), (x,), (x,)),
}
UNSUPPORTED = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "jvp of vmap": lambda f, x: torch.func.jvp(torch.vmap(f), (x[None],), (x[None],)),
    "dual input": run_dual_input,
    "dual input under no_grad": torch.no_grad()(run_dual_input),
    "dual gradient": run_dual_gradient,
    "hessian": lambda f, x: torch.func.hessian(wrap_with_sum(f))(x),
    "grad of grad": lambda f, x: torch.func.grad(wrap_with_sum(torch.func.grad(wrap_with_sum(f))))(x),
    "backward of grad": lambda f, x: (
        torch.func.grad(wrap_with_sum(f))(x.clone().requires_grad_()).sum().backward()
    ),
    "gradient penalty": run_gradient_penalty,
    "hvp": lambda f, x: torch.autograd.functional.hvp(wrap_with_sum(f), x, x),
    "jvp by double backward": lambda f, x: torch.autograd.functional.jvp(f, x, x),
    "is_grads_batched": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("transform", SUPPORTED.values(), ids=SUPPORTED)
@parametrize_tested_backend
def test_transform_is_correct(transform, gate):
    function, reference, x = gate
    with expect_kernels():
        assert_close(transform(function, x), transform(reference, x))


@pytest.mark.parametrize("transform", UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_transform_is_rejected(transform, gate):
    function, reference, x = gate
    transform(reference, x)
    with pytest.raises(RuntimeError, match="sublayers"):
        transform(function, x)


@pytest.mark.parametrize("name", ["grad", "jacrev", "grad of vmap", "jvp", "hessian", "grad of grad"])
def test_transform_inside_a_compiled_graph(name):
    def function(x):
        return sublayers.glu(x, x.flip(0)) + x**3

    torch.compiler.reset()
    transform, x = (SUPPORTED | UNSUPPORTED)[name], make_batch()[0, 0, :3]
    compiled = torch.compile(lambda x: transform(function, x), fullgraph=True, backend="aot_eager")
    if name in SUPPORTED:
        assert_close(compiled(x), transform(function, x))
    else:
        with pytest.raises(RuntimeError, match="sublayers has no"):
            compiled(x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("transform", [run_dual_input, run_gradient_penalty])
def test_compiled_graph_inside_a_transform_raises(transform, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: sublayers.glu(x, x) + x**3, backend=backend)
    # AOTAutograd rejects a second derivative of any graph, before ours is reached.
    with pytest.raises(RuntimeError, match=r"sublayers has no|double backward|donated buffers"):
        transform(compiled, make_batch())


@parametrize_opinfos
def test_every_function_rejects_tangents_and_second_derivatives(opinfo):
    function, floats, _ = make_float_function(opinfo, torch.float32)
    for name, primal in floats.items():

        def call_with_one(x, name=name):
            return function({name: x})

        with pytest.raises(NotImplementedError, match="sublayers has no forward-mode"):
            UNSUPPORTED["jvp"](call_with_one, primal)
        with pytest.raises(RuntimeError, match="sublayers has no second"):
            UNSUPPORTED["grad of grad"](call_with_one, primal)


def test_unpatch_is_the_remedy_that_the_error_names():
    model, original = MODEL_CASES["llama"].build_pair()
    for model_copy in (model, original):
        model_copy.inner.set_attn_implementation("eager")  # PyTorch's fused attention has none either.
    with pytest.raises(RuntimeError, match="unpatch"):
        run_gradient_penalty(model, make_batch())
    sublayers.unpatch(model)
    assert_close(run_gradient_penalty(model, make_batch()), run_gradient_penalty(original, make_batch()))
