import json
import sys

import pytest

from calib.errors import CalibError
from calib.trt import doctor
from calib.trt.doctor import COMPONENTS, Part, first_arch, obstacles, probe
from calib.trt.gpus import parse_arch


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("T4", 75),
        ("Tesla T4", 75),
        ("orin", 87),
        ("Jetson Orin Nano", 87),
        ("Jetson Nano", 53),
        ("NVIDIA A100-SXM4-80GB", 80),
        ("NVIDIA H100 80GB HBM3", 90),
        ("GeForce RTX 4070 Ti SUPER", 89),
        ("NVIDIA GeForce RTX 3060 Laptop GPU", 86),
        ("NVIDIA RTX A6000", 86),
        ("sm_89", 89),
        ("SM90a", 90),
        ("8.6", 86),
        ("120", 120),
    ],
)
def test_gpus_by_name_or_number(text, number):
    assert parse_arch(text).number == number


@pytest.mark.parametrize("text", ["", "RTX 4000", "8", "sm_1234", "Radeon"])
def test_unknown_gpus_are_never_guessed(text):
    with pytest.raises(CalibError, match="not a GPU that calib knows"):
        parse_arch(text)


def machine(capability="8.7", kernels_problem=None, **changes):
    """What the probes report where everything works."""
    gpus = [{"name": "A GPU", "compute_capability": capability}]
    return {name: Part("1.0") for name in COMPONENTS} | {
        "driver": Part("540.4.0", details={"gpus": gpus, "kernels_problem": kernels_problem}),
        "nvcc": Part("12.6", details={"path": "/cuda/bin/nvcc", "archs": [75, 87]}),
        "tensorrt": Part("10.3.0"),
        "jetpack": Part(),
        **changes,
    }


@pytest.mark.parametrize(
    ("parts", "broken", "fix"),
    [
        (machine(tensorrt=Part("11.4.0")), {"serve_table", "serve_batches"}, "pip install 'tensorrt<11'"),
        (machine(pycuda=Part()), {"calibrate_gpu", "serve_batches"}, "pip install pycuda"),
        (machine("9.0"), {"compile_plugins"}, "apt install cuda-toolkit"),
        (machine(kernels_problem="out of memory"), {"calibrate_gpu"}, "calib run --device cuda"),
        (
            machine(tensorrt=Part(), jetpack=Part("6")),
            {"serve_table", "serve_batches", "build"},
            "apt install nvidia-jetpack",
        ),
        (
            machine(driver=Part()),
            {"calibrate_gpu", "serve_table", "serve_batches", "build"},
            "ubuntu-drivers install",
        ),
    ],
)
def test_one_fault_stops_its_own_features_and_has_one_fix(parts, broken, fix):
    found = {name: each for name, each in obstacles(parts, first_arch(parts)).items() if each}
    assert found.keys() == broken
    assert all(fix in obstacle.fix for each in found.values() for obstacle in each)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("raise OSError('libcudnn.so.9: cannot open')", "libcudnn.so.9: cannot open"),
        ("import os; os.kill(os.getpid(), 9)", "it crashes Python (signal 9)"),
        ("raise SystemExit(3)", "it crashes Python (exit code 3)"),
        ("import os; os.write(1, b'\\xff noise'); def", "invalid syntax"),
        ("import os; os.write(1, b'\\xff noise')", "has no attribute '__version__'"),
    ],
)
def test_a_broken_package_is_reported(tmp_path, monkeypatch, source, problem):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert problem in probe("torch").problem


def test_a_package_that_hangs_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(60)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "TIMEOUT_SECONDS", 0.3)
    assert "no answer" in probe("torch").problem


@pytest.mark.parametrize(("l4t", "jetpack"), [(36, "6"), (39, "7.2")])
def test_jetpack_is_read_from_the_release_file(tmp_path, monkeypatch, l4t, jetpack):
    release = tmp_path / "nv_tegra_release"
    release.write_text(f"# R{l4t} (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n")
    monkeypatch.setattr(doctor, "TEGRA_RELEASE", release)
    COMPONENTS["jetpack"].look(part := Part())
    assert part == Part(jetpack, details={"l4t": f"{l4t}.4.3"})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvcc is a shell script")
def test_the_command_on_a_broken_machine(cli, tmp_path, monkeypatch):
    for name in ("onnxruntime", "llvmlite", "distributed", "torch", "tensorrt", "tensorrt_bindings"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('undefined symbol')")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.4, V11.4.315 compute_75 compute_87'")
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho '540.4.0, 8.7, Orin (nvgpu)'")
    for script in (nvcc, smi):
        script.chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    outcome = cli("doctor", "--gpu", "H100", "--format", "json")
    report = json.loads(outcome.out)
    assert outcome.code == 0
    assert report["parts"]["tensorrt"] == {"version": None, "problem": "undefined symbol"}
    assert report["parts"]["driver"]["gpus"] == [{"name": "Orin (nvgpu)", "compute_capability": "8.7"}]
    assert not report["features"]["calibrate_cpu"]["works"]
    assert report["features"]["compile_plugins"]["obstacles"][0]["cause"] == "nvcc 11.4 cannot target sm_90"
    assert report["plugin_flags"] == {
        "compute_capability": "9.0",
        "gpu_archs": "90",
        "gencode": "-gencode arch=compute_90,code=sm_90 -gencode arch=compute_90,code=compute_90",
        "nvcc_can_target": False,
    }

    text = cli("doctor").out
    assert "pip install onnxruntime" in text
    assert "which nvcc 11.4 can target" in text
    assert "-DGPU_ARCHS=87" in text
