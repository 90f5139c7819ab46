"""`python -m sublayers bench`: its shapes, its table, its plot and its files."""

import dataclasses
import functools
import json
import os
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sublayers
from environment import assert_success, run_python
from fp8_support import count_products, requires_fp8
from sublayers._ops.experts import reference as experts_reference
from sublayers._ops.glu import reference as glu_reference
from sublayers._runtime import config
from sublayers._runtime.hardware import get_gpu, simulate_gpu
from sublayers._testing.registry import OPINFOS
from sublayers._tools.bench import experts, glu, results, runner, table
from sublayers._tools.bench.case import wrap_function
from sublayers._tools.bench.cases import SHAPE_FORMATS, get_all_cases, make_case
from sublayers._tools.bench.wide import get_wide_cases
from sublayers._tools.cli.output import Output

RELEASED = Path(__file__).with_name("data") / "results-0.1.0.json"  # written by that version
QUICK = ("--implementation", "eager", "--implementation", "sublayers", "--runs", 2)
TINY = ("bench", "--op", "glu", "--case", "3x5", *QUICK)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "swiglu"], "--op must be one of"),
        (["--op", "glu", "--case", "huge"], "or TOKENSxHIDDEN for glu, with positive sizes; got 'huge'"),
        (["--op", "glu", "--case", "0x8"], "got '0x8'"),
        (["--op", "glu", "--case", "8x8x8"], "got '8x8x8'"),
        (["--op", "glu", "--case", "causal-8x8"], "got 'causal-8x8'"),
        (["--case", "causal-1x1x9x8x16"], "no more queries than keys, got 9 and 8"),
        (["--op", "glu", "--case", "1000000x1000000", "--dtype", "float16"], "at least 11,176 GiB for glu"),
        (["--op", "glu", "--case", "9999999999x9999999999"], "needs at least"),
        (["--case", "t5-1x1x8x8x16"], "as many queries as keys and a head size of 64"),
        (["--case", "t5-deberta-1x1x8x8x64"], "t5 and deberta must be the only kind of table"),
        (["--dtype", "int8"], "invalid choice: 'int8'"),
        (["--implementation", "ours"], "--implementation must be one of eager"),
        (["--runs", "1"], "--runs must be at least 2, got 1"),
        (["--json", "absent/results.json"], "--json must name a file in a directory"),
        (["--json", "file/results.json"], "Not a directory"),
        (["--json", "dangling"], "No such file"),
        (["--json", "loop"], "symbolic links"),
        (["--json", "."], "it is not a file"),
        (["--json", "new/"], "no file name"),
        (["--json", ""], "no file name"),
        (["--json", "x" * 300], "too long"),
        (["--from", "absent.json"], "No such file"),
        (["--from", "file"], "expected a format_version of 1, got 2"),
        (["--from", RELEASED, "--list"], "--list does not apply to --from"),
        (["--from", RELEASED, "--candidates"], "--candidates does not apply to --from"),
        (["--from", RELEASED, "--op", "glu_ffn"], "--op must be one of glu, token_matmul, got"),
    ],
)
def test_bad_arguments(arguments, message, get_usage_error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text('{"format_version": 2}')
    Path("dangling").symlink_to("absent/results.json")
    Path("loop").symlink_to("loop")
    assert message in get_usage_error("bench", *arguments)
    assert sorted(os.listdir()) == ["dangling", "file", "loop"]


@pytest.mark.parametrize(
    ("op", "name", "argument", "shape"),
    [
        ("glu", "5x7", "up", (5, 7)),
        ("glu_packed", "5x7", "z", (5, 14)),
        ("glu_ffn", "5x6x7", "w_down", (6, 7)),
        ("glu_ffn_packed", "5x6x7", "w_in", (14, 6)),
        ("glu_experts", "gptoss-skewed-5x6x7x3x2", "w_in", (3, 14, 6)),
        ("glu_experts", "lora-5x6x7x3x2", "lora_in_b", (3, 14, 16)),
        ("token_matmul", "causal-toeplitz-2x5x6", "weight", (9,)),
        ("token_mlp", "2x5x6x7", "w1", (7, 5)),
        ("spatial_gate", "gelu-causal-2x5x6", "z", (2, 5, 12)),
        ("rel_attention", "2x3x7x5x8", "r", (3, 11, 8)),
        ("rel_attention", "causal-2x3x5x7x8", "r", (3, 7, 8)),
        ("rel_attention", "ragged-dropout-2x3x7x7x8", "key_mask", (2, 7)),
        ("rel_attention", "deberta-ragged-dropout-3x1x5x5x64", "key_mask", (3, 5)),
        ("rel_attention_varlen", "2x3x6x8", "q", (9, 3, 8)),
        ("rel_attention_varlen", "dropout-2x3x6x8", "q", (9, 3, 8)),
    ],
)
def test_any_shape_is_checked_and_timed(op, name, argument, shape, main, tmp_path):
    assert make_case(op, name).sample.make_arguments("meta")[argument].shape == shape
    file = tmp_path / "results.json"
    assert main("bench", "--op", op, "--case", name, "--dtype", "float16", *QUICK, "--json", file) == 0
    rows = json.loads(file.read_text())["rows"]
    assert [(row["op"], row["case"], row["dtype"]) for row in rows] == 4 * [(op, name, "float16")]
    assert [row.get("checked_against") for row in rows] == 2 * [None, "eager"]


@pytest.mark.parametrize("op", ["lora_gate", "glu_experts", "expert_linear", "rel_attention_varlen"])
def test_both_directions_are_timed(op, main, tmp_path):
    main("bench", "--op", op, *QUICK, "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert not [row for row in results["unmeasured"] if "error" in row]
    fused_rows = [row for row in results["rows"] if row["implementation"] == "sublayers"]
    assert {row["direction"] for row in fused_rows} == {"forward", "train"}


def test_every_function_takes_a_shape():
    assert {*SHAPE_FORMATS} == {*OPINFOS}


def test_attention_takes_other_lengths_in_the_style_of_its_list():
    arguments = make_case("rel_attention", "causal-1024x1024-d32").sample.make_arguments("meta")
    assert (arguments["q"].shape, arguments["causal"]) == ((8, 32, 1024, 32), True)


def test_a_wrong_result_is_not_timed(device):
    case = next(case for case in get_all_cases(small=True) if case.op == "glu")
    wrong = {"eager": case.implementations["eager"], "sublayers": wrap_function(lambda gate, up: gate * up)}
    rows = list(runner.measure_case(case._replace(implementations=wrong), device, runs=2))
    assert ["median_ms" in row for row in rows] == [True, False, True, False]
    assert "L2 error" in rows[1]["error"]


def test_dropout_is_off_for_the_check_and_on_for_the_timing(device):
    case, rates = make_case("rel_attention", "t5-ragged-dropout-2x1x5x5x64"), []

    def prepare(arguments):
        workload = case.implementations["sublayers"](arguments)
        return workload._replace(forward=lambda: rates.append(arguments["dropout_p"]) or workload.forward())

    implementations = {name: case.implementations[name] for name in ("eager", "sdpa-bias")} | {
        "other": prepare
    }
    rows = list(
        runner.measure_case(
            case._replace(implementations=implementations, directions=("forward",)), device, 2
        )
    )
    assert [row.get("checked_against") for row in rows] == [None, "eager", "eager"]
    assert (rates[0], {*rates[1:]}) == (0, {0.1})


@pytest.mark.parametrize("name", ["ragged-dropout-2x1x9x9x8", "t5-dropout-2x1x9x9x64", "dropout-2x1x9x8"])
def test_attention_baselines_apply_dropout(name, device):
    case = make_case("rel_attention", name) or make_case("rel_attention_varlen", name)
    arguments = case.sample.make_arguments(device, torch.float32)
    for implementation in ("eager", "sdpa-bias", "sublayers"):
        forward = case.implementations[implementation](arguments).forward
        assert not forward().equal(forward()), implementation


def test_rows_name_the_candidate_that_ran(device, monkeypatch):
    monkeypatch.setenv("SUBLAYERS_VERIFY", "0")  # its large inputs are slow in the interpreter
    case = make_case("glu", "3x5")._replace(directions=("train",))
    with simulate_gpu(get_gpu(device), ("triton",)):
        row, *forced_rows = runner.measure_case(case, device, 2, only=["sublayers"], candidates=True)
    assert len(forced_rows) >= 4
    for each in forced_rows:
        selection = {"pass": each["key"]["step"], "candidate": each["candidate"], "reason": "forced by name"}
        assert selection in each["selections"]
    assert [each["pass"] for each in row["selections"]] == ["glu.forward", "glu.backward"]
    assert all(each["reason"].startswith("the default on") for each in row["selections"])
    assert next(table.format_rows([row])).endswith("ran triton/gate")


def test_wide_cases_cover_few_tokens_and_ragged_batches_in_every_dtype():
    cases = {(case.op, case.sample.name): case for case in get_wide_cases(small=False)}
    for op in ("glu_ffn", "glu_experts", "lora_gate"):
        arguments = [case.sample.make_arguments("meta") for case in cases.values() if case.op == op]
        assert [len(each["x"]) for each in arguments] == [1, 16, 128, 1024]
    for length in (64, 512):
        case = cases["rel_attention", f"deberta-ragged-dropout-32x12x{length}x{length}x64"]
        arguments = case.sample.make_arguments("meta")
        assert (arguments["key_mask"].shape, arguments["dropout_p"]) == ((32, length), 0.1)
    assert {len(case.dtypes) for case in cases.values() if case.op in OPINFOS} == {3}
    assert {"torch.compile", "liger"} <= {*cases["transformers", "llama-3-8b-4x1024"].implementations}


def test_wide_list_is_timed_in_its_dtypes(main, tmp_path):
    assert main("bench", "--wide", "--op", "glu", *QUICK, "--json", tmp_path / "wide.json") == 0
    _, rows = results.load_results(tmp_path / "wide.json")
    assert all(map(results.is_measured, rows))
    assert {row["dtype"] for row in rows} == {"float32", "float16", "bfloat16"}


@pytest.mark.parametrize(
    "name", [case.sample.name for case in get_wide_cases(True) if case.op == "transformers"]
)
def test_whole_models_are_checked_against_their_originals(name, device):
    pytest.importorskip("transformers")
    (case,) = (case for case in get_wide_cases(small=True) if case.sample.name == name)
    with config.use_backend("torch"):  # on a CPU, "auto" may leave a small call to the original
        (row,) = runner.measure_case(case, device, 2, only=["sublayers"])
    assert (row.get("error"), row["checked_against"]) == (None, "eager")
    assert row["selections"]


def run_fake_quack(x, weight1, weight2, activation, concat_layout=False):
    assert (activation, concat_layout) == ("swiglu", True)
    return glu_reference.glu_ffn_packed(x, weight1, weight2)


def run_fake_sonicmoe(x, router_scores, token_indices, expert_indices, w1, w2, E, concat_layout, **options):
    """SonicMoE takes sorted tokens, and weights whose last axis is the expert."""
    assert (token_indices.dtype, expert_indices.dtype, concat_layout) == (torch.int32, torch.int32, True)
    assert (token_indices.diff() >= 0).all()
    assert w1.shape[2] == w2.shape[2] == E
    weights = w1.permute(2, 0, 1), w2.permute(2, 0, 1)
    rows = experts_reference.glu_experts(
        x[token_indices], *weights, expert_indices[:, None], router_scores[:, None]
    )
    return torch.zeros_like(x).index_add(0, token_indices, rows), None


@pytest.mark.parametrize(
    ("op", "name", "baseline"),
    [
        ("glu_ffn", "5x8x16", "quack"),
        ("glu_ffn_packed", "5x8x16", "quack"),
        ("glu_experts", "5x8x16x3x2", "sonicmoe"),
    ],
)
def test_baselines_get_their_own_layouts(op, name, baseline, device, monkeypatch):
    fake = types.SimpleNamespace(mlp_func=run_fake_quack, moe_general_routing_inputs=run_fake_sonicmoe)
    fake.enums = types.SimpleNamespace(ActivationType=types.SimpleNamespace(SWIGLU="swiglu"))
    for module in (glu, experts):
        monkeypatch.setattr(module, "import_baseline", lambda *arguments: fake)
    rows = list(runner.measure_case(make_case(op, name), device, 2, [baseline], dtype=torch.float16))
    assert [(row.get("error"), row.get("checked_against")) for row in rows] == 2 * [(None, "eager")]


@pytest.mark.parametrize(
    ("op", "name", "baseline", "package"),
    [
        ("glu_ffn", "5x8x16", "quack", "quack"),
        ("glu_experts", "5x8x16x3x2", "sonicmoe", "sonicmoe"),
        ("rel_attention", "t5-1x1x8x8x64", "cudnn-bias", "cudnn"),
        ("rel_attention_varlen", "2x1x8x8", "cudnn-bias", "cudnn"),
    ],
)
def test_an_absent_baseline_is_skipped(op, name, baseline, package, device, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    rows = list(runner.measure_case(make_case(op, name), device, 2, [baseline]))
    assert [row["skipped"].split()[0] for row in rows] == [package, package]


def make_row(implementation, milliseconds, case="8x8", op="glu"):
    names = {
        "op": op,
        "case": case,
        "dtype": "float32",
        "direction": "train",
        "implementation": implementation,
    }
    return names | {"median_ms": milliseconds, "spread_ms": 0, "peak_bytes": 2**20 * milliseconds}


def test_speed_ups_are_over_the_best_eager_and_the_best_baseline():
    times = {
        "eager": 9,
        "sublayers": 2,
        "eager-bmm": 6,
        "flex": 5,
        "liger": 1,
        "copy": 0.1,
        "sublayers[x]": 0.2,
    }
    lines = list(table.format_rows([make_row(*each) for each in times.items()]))
    assert lines[1].endswith("3.00x as fast as eager-bmm    0.50x as fast as liger")
    assert lines[5].endswith("MiB")


def test_results_of_the_first_release_open_whole(main, capsys, tmp_path):
    assert main("bench", "--from", RELEASED, "--json", tmp_path / "again.json") == 0
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(RELEASED.read_text())
    printed = capsys.readouterr().out
    assert printed.count(" ms   spread ") == 12
    assert "0.186 ms   spread   0.037 ms   peak       0.8 MiB    0.33x as fast as eager" in printed
    assert printed.count("skipped: Liger needs a GPU") == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_open_as_windows_saves_them(encoding, tmp_path):
    (tmp_path / "saved.json").write_text(RELEASED.read_text(), encoding, newline="\r\n")
    assert results.load_results(tmp_path / "saved.json") == results.load_results(RELEASED)


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-1", '"2"', "null"])
def test_a_metric_that_is_not_a_time_is_rejected(value, tmp_path):
    (tmp_path / "edited.json").write_text(re.sub(r'(?<="median_ms": )[^,]+', value, RELEASED.read_text()))
    with pytest.raises(ValueError, match=r"entry 0 of 'rows' has .* for 'median_ms'"):
        results.load_results(tmp_path / "edited.json")


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("rows", {"floor_ms": "0.03"}, "has '0.03' for 'floor_ms', which must be a finite number"),
        ("rows", {"dtype": 32}, "has 32 for 'dtype', which must be a string"),
        ("rows", {"flops": None}, "has None for 'flops'"),
        ("rows", {"median_ms": True}, "has True for 'median_ms'"),
        ("rows", {"peak_bytes": 10**400}, "for 'peak_bytes'"),
        ("unmeasured", {"dtype": ["float32"]}, "entry 0 of 'unmeasured' has ['float32'] for 'dtype'"),
    ],
)
def test_a_wrong_field_is_named(key, change, message, get_usage_error, tmp_path):
    document = json.loads(RELEASED.read_text())
    document[key][0] |= change
    (tmp_path / "edited.json").write_text(json.dumps(document))
    assert message in get_usage_error("bench", "--from", tmp_path / "edited.json")


@pytest.mark.parametrize(("flag", "name"), [("--json", "results"), ("--json", "link"), ("--plot", "results")])
def test_stored_results_are_not_overwritten(flag, name, get_usage_error, tmp_path):
    if flag == "--plot":
        pytest.importorskip("matplotlib")
    (path := tmp_path / "results").write_bytes(RELEASED.read_bytes())
    (tmp_path / "link").symlink_to(path)
    error = get_usage_error("bench", "--from", path, "--implementation", "eager", flag, tmp_path / name)
    assert "would overwrite the file that --from reads" in error
    assert path.read_bytes() == RELEASED.read_bytes()


def test_stored_results_are_written_whole_if_printing_fails(main, monkeypatch, tmp_path):
    def raise_broken_pipe(rows):
        raise BrokenPipeError

    monkeypatch.setattr(table, "format_rows", raise_broken_pipe)
    with pytest.raises(BrokenPipeError):
        main("bench", "--from", RELEASED, "--json", tmp_path / "copy.json")
    assert results.load_results(tmp_path / "copy.json") == results.load_results(RELEASED)


def test_version(main, capsys):
    with pytest.raises(SystemExit, match="0"):
        main("--version")
    assert capsys.readouterr().out == f"sublayers {sublayers.__version__}\n"


@pytest.fixture
def plot():
    pytest.importorskip("matplotlib")
    from sublayers._tools.bench import plot

    return plot


def test_plot_shows_time_and_memory_against_the_size_that_varies(plot):
    rows = [
        make_row(name, length / speed, f"1x2x{length}x{length}x16", "rel_attention")
        for length in (64, 16, 32)
        for name, speed in (("eager", 8), ("sublayers", 16))
    ]
    time, memory = plot.draw_figure(rows, "").axes
    assert (time.get_xlabel(), memory.get_ylabel()) == ("queries and keys", "peak memory, MiB")
    for axes in (time, memory):
        drawn = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        assert drawn == {"eager": [[16, 2], [32, 4], [64, 8]], "sublayers": [[16, 1], [32, 2], [64, 4]]}


def test_plot_orders_unlike_cases_by_size_and_keeps_their_names_as_text(plot):
    rows = [make_row("eager", 3, "$\\large$"), make_row("eager", 1, "4x4")]
    assert [label.get_text() for label in plot.draw_figure(rows, "").axes[0].get_xticklabels()] == [
        "4x4",
        "$\\large$",
    ]
    assert b"<svg" in plot.render_image(rows, "", "svg")


def test_plot_file(plot, main, get_usage_error, tmp_path):
    assert "--plot must end in one of" in get_usage_error(*TINY, "--plot", tmp_path / "plot.doc")
    assert "two files" in get_usage_error(*TINY, "--plot", tmp_path / "same", "--json", tmp_path / "same")
    main(*TINY, "--case", "6x5", "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_json_goes_through_a_link(main, tmp_path):
    target, link = tmp_path / "target.json", tmp_path / "link.json"
    target.touch(0o600)
    link.symlink_to(target.name)
    main(*TINY, "--json", link)
    assert link.is_symlink()
    assert len(json.loads(target.read_text())["rows"]) == 4
    assert (target.stat().st_mode & 0o777, len(os.listdir(tmp_path))) == (0o600, 2)


def test_a_pipe_gets_one_document(main, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    main(*TINY, "--json", pipe)
    reader.join(30)
    assert len(json.loads(read[0])["rows"]) == 4
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_the_standard_output_holds_the_json_alone(name, main, capfd):
    main(*TINY, "--json", name)
    printed = capfd.readouterr()
    assert len(json.loads(printed.out)["rows"]) == 4
    assert "as fast as eager" in printed.err


def test_writers_do_not_collide(tmp_path):
    file = tmp_path / "results.json"

    def write_and_read(letter):
        output = Output("--json", str(file))
        for _ in range(50):
            output.write_json(letter * 100_000)
            assert json.loads(file.read_text()) in [each * 100_000 for each in "abc"]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_and_read, "abc"))
    assert os.listdir(tmp_path) == ["results.json"]


def test_an_interrupted_run_keeps_its_rows(main, monkeypatch, tmp_path):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "compute_roofline", interrupt)
    with pytest.raises(KeyboardInterrupt):
        main(*TINY, "--json", tmp_path / "results.json")
    assert [row["implementation"] for row in results.load_results(tmp_path / "results.json")[1]] == ["eager"]


def test_pytest_benchmarks_runs_the_same_cases():
    pytest.importorskip("pytest_benchmark")
    output = assert_success(
        run_python("-m", "pytest", "benchmarks", "-q", "-k", "glu_ffn_packed and not compile")
    )
    assert "4 passed" in output


@requires_fp8
@pytest.mark.parametrize(
    ("op", "name"), [("glu_ffn", "fp8-64x64x96"), ("lora_gate", "fp8-dropout-64x64x96x16")]
)
def test_fp8_cases_time_fp8_or_are_skipped(op, name, device):
    case = make_case(op, name)._replace(directions=("train",))
    for implementation in ("sublayers", "sublayers-16-bit"):
        with config.use_backend("torch"), count_products() as spy:
            (row,) = runner.measure_case(case, device, 2, only=[implementation])
        assert results.is_measured(row), row
        assert (row["checked_against"], spy.called) == ("eager", implementation == "sublayers")
    with pytest.warns(UserWarning, match="at least 1024"):
        (row,) = runner.measure_case(case, device, 2, only=["sublayers"])
    assert "would not run in FP8" in row["skipped"]


@pytest.mark.full
def test_torchao_baseline_matches_eager_in_its_emulation(device, monkeypatch):
    float8 = pytest.importorskip("torchao.float8")
    convert = float8.convert_to_float8_training

    def convert_emulated(module, config):
        return convert(module, config=dataclasses.replace(config, emulate=True))

    monkeypatch.setattr(float8, "convert_to_float8_training", convert_emulated)
    monkeypatch.setattr(glu, "import_baseline", lambda *_: float8)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    case = make_case("glu_ffn", "fp8-64x64x96")._replace(directions=("train",))
    (row,) = runner.measure_case(case, device, 2, only=["torchao-compiled"])
    assert results.is_measured(row), row
