"""`torch.compile` and `torch.export` over lengths that change, with the kernels running inside."""

import io

import pytest
import torch
from torch import nn

import sublayers
from environment import DEVICE
from generic import parametrize_opinfos
from patching import OpCounter
from stacks import (
    LENGTH,
    MODEL_CASES,
    MODULES,
    assert_close,
    assert_same_step,
    expect_kernels,
    make_batch,
    parametrize_cases,
    parametrize_tested_backend,
    run_step,
    use_pytorch,
    use_tested_backend,
)
from sublayers._testing.comparator import check_accuracy
from sublayers._testing.harness import compute_expected, run_fwd_bwd


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()
    # Else sizes that happen to be equal in the first call are taken to be equal always.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        yield


def resize_arguments(opinfo, arguments):
    """One sample more, and three tokens fewer if the op serves any length."""
    changed = {name: torch.cat((arguments[name], arguments[name][:1])) for name in opinfo.batched}
    if opinfo.name == "rel_attention":
        axes = {"q": [2], "k": [2], "v": [2], "key_mask": [1], "attn_mask": [2, 3]}
    elif opinfo.name == "rel_attention_varlen":
        changed = {name: arguments[name][:-3].clone() for name in "qkv"}
        return (
            arguments
            | changed
            | {"cu_seqlens": arguments["cu_seqlens"].new_tensor([0, 9, 9, 12, 26]), "max_seqlen": 14}
        )
    else:
        is_fixed = opinfo.name in ("token_matmul", "token_mlp", "glu_experts", "expert_linear")
        axes = {} if is_fixed else {name: [1] for name in changed}
    for name in axes:
        for axis in axes[name]:
            changed[name] = changed[name].narrow(axis, 0, changed[name].shape[axis] - 3).contiguous()
    return arguments | changed


@pytest.mark.quick
@parametrize_opinfos
@parametrize_tested_backend(slow=True)
def test_one_graph_of_a_function_serves_other_sizes(opinfo):
    first = opinfo.basic.make_arguments(DEVICE)
    second = resize_arguments(opinfo, first)
    compiled = torch.compile(opinfo.function, fullgraph=True, dynamic=True, backend="aot_eager")
    with use_tested_backend():
        compute_expected(opinfo, first).assert_close(run_fwd_bwd(compiled, first))
    with expect_kernels(), torch.compiler.set_stance("fail_on_recompile"):
        results = run_fwd_bwd(compiled, second)
    compute_expected(opinfo, second).assert_close(results)


def make_resized_batch(case):
    """Past the attention's window, and across a multiple of 16."""
    return make_batch(3, 22 if case.has_dynamic_length else LENGTH)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name in ("parakeet", "mixer", "gmlp")))
        for name in MODEL_CASES
    ],
)
@parametrize_tested_backend(slow=True)
def test_one_graph_of_a_model_serves_other_sizes(name, backend):
    model, original = MODEL_CASES[name].build_pair()
    graph = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)

    has_convolutions = (name, backend) == ("parakeet", "inductor")

    def compiled(x):
        if has_convolutions:  # Inductor fails on them, patched or not, if the number of features may vary.
            torch._dynamo.mark_static(x, x.ndim - 1)
        return graph(x)

    with use_tested_backend():
        run_step(model, make_batch(), compiled)
    stance = "default" if has_convolutions else "fail_on_recompile"  # It compiles them anew for each length.
    with torch.compiler.set_stance(stance):
        assert_same_step(model, original, make_resized_batch(MODEL_CASES[name]), compiled)


@pytest.mark.full
@parametrize_tested_backend
def test_inductor_draws_dropout_anew_and_replays_it_in_a_checkpoint():
    module = sublayers.nn.GLUFeedForward(16, 64, activation="identity", dropout_p=0.5, device=DEVICE)

    @torch.compile(fullgraph=True)
    def run_twice(x):
        return [torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False) for _ in range(2)]

    with use_tested_backend():
        first, second = run_twice(make_batch())
        assert not torch.equal(first, second)
        assert not torch.equal(first, run_twice(make_batch())[0])
    # The output is linear in this weight, as long as backward has the mask of forward.
    weight = module.down_proj.weight
    assert_close((torch.autograd.grad(first.sum(), weight)[0] * weight).sum(), first.sum())


@parametrize_tested_backend(slow=True)
def test_inductor_gets_the_strides_of_the_fake_op():
    """It asserts them at run time. A graph of our ops alone needs no C++ compiler."""

    def chain(q, weight, table):
        heads = q.transpose(1, 2)
        attended = sublayers.rel_attention(heads, heads.detach(), heads.detach(), table, causal=True)
        return sublayers.glu_packed(sublayers.token_matmul(attended, weight, causal=True))

    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    for stance, length in (("default", 5), ("fail_on_recompile", 7)):
        arguments = {
            "q": make_batch(2, length).unflatten(2, (2, 8)).clone(),
            "weight": make_batch(1, 16)[0].clone(),
        }
        arguments["table"] = make_batch(2, 11)[..., :8].clone()
        context = use_tested_backend() if stance == "default" else expect_kernels()
        with context, torch.compiler.set_stance(stance):
            results = run_fwd_bwd(compiled, arguments)
        with use_pytorch():
            assert_close(results, run_fwd_bwd(chain, arguments))


@parametrize_tested_backend
def test_compiled_autograd_traces_the_backward_of_an_eager_call():
    model, original = MODULES["SwiGLU"].build_pair()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with use_tested_backend(), torch._dynamo.compiled_autograd._enable(compiler):
        results = run_step(model, make_batch())
    with use_pytorch():
        assert_close(results, run_step(original, make_batch()))


def export_model(case, model):
    sizes = {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.DYNAMIC} if case.has_dynamic_length else {})
    return torch.export.export(model, (make_batch(),), dynamic_shapes=(sizes,))


@parametrize_cases(MODEL_CASES)
@parametrize_tested_backend(slow=True)
def test_exported_model_trains_at_other_sizes_on_the_current_backend(case):
    model, original = case.build_pair()
    with use_pytorch(), torch.no_grad():
        program = export_model(case, model).module()
    assert_same_step(program, original, make_resized_batch(case))


@pytest.mark.quick
@parametrize_cases(MODULES)
@parametrize_tested_backend
def test_exported_module_follows_autocast_and_rejects_another_dtype(case):
    model = case.build_original()
    program = export_model(case, model).module()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        with expect_kernels():
            results = run_step(program, make_batch())
        with use_pytorch():
            eager = run_step(model, make_batch())
    exact = run_step(case.build_original().double(), make_batch().double())
    assert results["output"].dtype == eager["output"].dtype
    for name, result in results.items():
        check_accuracy(name, result.bfloat16(), eager[name].bfloat16(), exact[name])
    with pytest.raises((TypeError, RuntimeError), match="dtype"):
        program(make_batch().half())


@pytest.mark.quick
@parametrize_tested_backend
def test_exported_program_is_saved_and_decomposed():
    case = MODULES["SwiGLU"]
    model, file = case.build_original(), io.BytesIO()
    with use_tested_backend():
        torch.export.save(export_model(case, model), file)
        file.seek(0)
        program = torch.export.load(file)
        decomposed = program.run_decompositions()
    for each_program in (program, decomposed):
        assert_same_step(each_program.module(), model, make_batch(3, 4))


def test_exported_program_saves_nothing_for_inference():
    class SaveCounter(OpCounter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "sublayers":
                self.counts[args[-3]] += 1
            return op(*args, **(kwargs or {}))

    case = MODULES["SwiGLU"]
    program = export_model(case, case.build_original()).module()
    for mode, save in ((torch.no_grad, False), (torch.inference_mode, False), (torch.enable_grad, True)):
        with mode(), SaveCounter() as counter:
            program(make_batch())
        assert counter.counts == {save: 1}


@pytest.mark.quick
def test_function_class_is_traced_with_its_defaults_or_rejected():
    class Gate(nn.Module):
        def forward(self, x):
            return sublayers.GLUFunction.apply(x, x.flip(0)) + x

    assert_close(torch.compile(Gate(), fullgraph=True, backend="eager")(make_batch()), Gate()(make_batch()))
    x = make_batch().requires_grad_()
    assert_same_step(torch.export.export(Gate(), (x,), strict=False).module(), Gate(), make_batch())
    with pytest.raises(RuntimeError, match=r"strict export gives the Function classes of sublayers\.glu "):
        torch.export.export(Gate(), (x,), strict=True)


@pytest.mark.quick
@parametrize_opinfos
def test_function_compiles_for_fixed_sizes(opinfo):
    arguments = opinfo.basic.make_arguments(DEVICE)
    compiled = torch.compile(opinfo.function, fullgraph=True, dynamic=False, backend="eager")
    compute_expected(opinfo, arguments).assert_close(run_fwd_bwd(compiled, arguments))
