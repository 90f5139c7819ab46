"""The training scripts and the reproductions, on tiny runs."""

import runpy
import sys

import numpy as np
import pytest
import torch

import environment

for package in ("matplotlib", "sklearn", "tqdm"):
    pytest.importorskip(package)

EXAMPLES = environment.ROOT / "examples"
TINY = ["--steps", "4", "--batch-size", "4", "--set", "width=16"]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, and returns what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def get_usage_error(run, capsys):
    def get_usage_error(*arguments):
        with pytest.raises(SystemExit) as stop:
            run(*arguments)
        assert stop.value.code
        return capsys.readouterr().err

    return get_usage_error


@pytest.fixture
def text(tmp_path):
    """The arguments that train on a small file."""
    path = tmp_path / "text.txt"
    path.write_bytes("Größe, 大小 and size.\r\n".encode() * 20 + bytes(range(256)))
    return [path, "--context", "8", *TINY]


def load_weights(path):
    return torch.load(path, weights_only=True)["model"]


@pytest.mark.parametrize("model", ["txl", "sandwich", "gmlp", "amlp"])
def test_text_model_learns(model, run, tmp_path):
    (tmp_path / "text.txt").write_text("abcd" * 100)
    options = ["--steps", "20", "--learning-rate", "0.03", "--context", "8", "--model", model]
    assert float(run("train_text.py", tmp_path / "text.txt", *TINY, *options).split()[0]) < 3


@pytest.mark.parametrize("model", ["mixer", "gmlp"])
def test_image_model_learns_digits_under_autocast(model, run):
    assert float(run("train_images.py", "--model", model, "--steps", "100", "--autocast").split("%")[0]) > 40


def test_interrupted_save_resumes_exactly(run, get_usage_error, text, tmp_path, monkeypatch):
    options = [*text, "--set", "dropout_p=0.1", "--save-every", "2", "--device", "cpu", "--checkpoint"]
    uninterrupted = run("train_text.py", *options, tmp_path / "uninterrupted.pt")
    save = torch.save

    def fail_halfway(state, file):
        save(state, file)
        if state["step"] == 4:
            file.truncate(100)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail_halfway)
        get_usage_error("train_text.py", *options, tmp_path / "broken.pt")
    first, rest = run("train_text.py", *options, tmp_path / "broken.pt").split("\n", 1)
    assert first.startswith("Resuming from step 2")
    assert rest == uninterrupted
    torch.testing.assert_close(
        load_weights(tmp_path / "broken.pt"), load_weights(tmp_path / "uninterrupted.pt"), atol=0, rtol=0
    )


def test_mismatched_checkpoint_is_rejected_and_kept(run, get_usage_error, text, tmp_path):
    checkpoint = tmp_path / "run.pt"
    run("train_text.py", *text, "--checkpoint", checkpoint)
    saved = checkpoint.read_bytes()
    assert "its context is 8, not 9" in get_usage_error(
        "train_text.py", *text, "--context", "9", "--checkpoint", checkpoint
    )
    assert "its learning rate is 0.003, not 0.1" in get_usage_error(
        "train_text.py", *text, "--learning-rate", "0.1", "--checkpoint", checkpoint
    )
    assert checkpoint.read_bytes() == saved

    weight = max(load_weights(checkpoint).values(), key=torch.numel).numpy().tobytes()
    checkpoint.write_bytes(saved.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    assert "is damaged" in get_usage_error("train_text.py", *text, "--checkpoint", checkpoint)
    for damaged in (b"", b"notes", saved[:1000]):
        checkpoint.write_bytes(damaged)
        assert "is not a checkpoint" in get_usage_error("train_text.py", *text, "--checkpoint", checkpoint)


@pytest.mark.parametrize("script", ["train_text.py", "train_images.py"])
def test_a_run_that_diverges_fails_and_keeps_its_checkpoint(script, run, get_usage_error, text, tmp_path):
    checkpoint = tmp_path / "run.pt"
    options = [*(text if script == "train_text.py" else TINY), "--checkpoint", checkpoint]
    run(script, *options)
    state = torch.load(checkpoint)
    del state["identity"]["learning rate"]  # As version 0.1.0 wrote it, so that any rate is accepted.
    torch.save(state, checkpoint)
    saved = checkpoint.read_bytes()
    assert "diverged by step 8" in get_usage_error(
        script, *options, "--steps", "8", "--learning-rate", "1e30"
    )
    assert checkpoint.read_bytes() == saved

    next(iter(state["model"].values())).fill_(torch.nan)
    torch.save(state, checkpoint)
    assert "a run that diverged" in get_usage_error(script, *options)


def test_bad_files_and_options_get_clear_errors(get_usage_error, text, tmp_path):
    assert "No such file or directory" in get_usage_error("train_text.py", tmp_path / "missing.txt")
    assert "at least 1010 bytes for --context 100, got 796" in get_usage_error(
        "train_text.py", *text, "--context", "100"
    )
    assert "finite number" in get_usage_error("train_text.py", *text, "--learning-rate", "nan")
    assert "got layers" in get_usage_error("train_text.py", *text, "--set", "layers=2")
    assert "needs torchrun" in get_usage_error("train_text.py", *text, "--parallel", "fsdp")
    assert "can be written" in get_usage_error(
        "train_text.py", *text, "--checkpoint", tmp_path / "missing" / "run.pt"
    )
    assert "must be an .npz file" in get_usage_error("train_images.py", text[0])
    np.savez(tmp_path / "images.npz", images=np.zeros((9, 8, 8, 3)), labels=np.arange(9))
    assert "got [9, 8, 8, 3]" in get_usage_error("train_images.py", tmp_path / "images.npz")


def test_images_from_a_file(run, tmp_path):
    labels = np.arange(40) % 2
    images = np.broadcast_to(200 * labels[:, None, None, None], (40, 3, 10, 10)).astype(np.uint8)
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    assert run("train_images.py", tmp_path / "images.npz", "--steps", "10").startswith("100.00%")


@pytest.mark.full
@pytest.mark.parametrize(
    ("parallel", "model"),
    [("ddp", "txl"), ("ddp", "amlp"), ("fsdp", "txl"), ("fsdp", "amlp"), ("fsdp", "sandwich")],
)
def test_two_processes_train_and_resume_as_one_does(parallel, model, run, text, tmp_path):
    options = [*text, "--model", model, "--device", "cpu"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", EXAMPLES / "train_text.py"]
    for steps in ("2", "4"):
        alone = run("train_text.py", *options, "--steps", steps, "--checkpoint", tmp_path / "one.pt")
        arguments = [*options, "--steps", steps, "--parallel", parallel, "--checkpoint", tmp_path / "two.pt"]
        together = environment.assert_success(
            environment.run_python(*launch, *arguments, GLOO_SOCKET_IFNAME="lo")
        )
    assert together.startswith("Resuming from step 2")
    bits = [float(output.splitlines()[1].split()[0]) for output in (together, alone)]
    assert bits[0] == pytest.approx(bits[1], abs=2e-4)
    assert load_weights(tmp_path / "two.pt").keys() == load_weights(tmp_path / "one.pt").keys()


@pytest.mark.parametrize(
    "name",
    [
        "toeplitz",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("glu", "memory", "sandwich", "shuffle")),
    ],
)
def test_reproduction_prints_a_table_and_plots(name, run, tmp_path):
    output = run(f"reproduce_{name}.py", "--steps", "2", "--seeds", "2", "--plot", tmp_path / "plot.png")
    assert " ± " in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_what_the_reproductions_measure(run):
    from reproduce_shuffle import PATCH, SIZE, make_pixel_order
    from reproduce_toeplitz import compute_toeplitz_fraction

    matrix = torch.randn(63, generator=torch.Generator().manual_seed(0)).unfold(0, 32, 1)
    assert compute_toeplitz_fraction(matrix.flip(0)) == pytest.approx(1, abs=1e-5)
    assert compute_toeplitz_fraction(matrix) < 0.2

    order = make_pixel_order("patches shuffled", 0)
    assert sorted(order.tolist()) == list(range(SIZE**2)) != order.tolist()
    patch_of = (order // SIZE // PATCH * SIZE + order % SIZE // PATCH).view(SIZE, SIZE)
    assert all(len(part.unique()) == 1 for rows in patch_of.split(PATCH) for part in rows.split(PATCH, 1))
