"""`calib build --print-command`. The expected options are those of trtexec's source; no trtexec runs here."""

import json
import os
import shlex
import subprocess

import numpy as np
import onnx
import pytest

import calib
from calib.graph.load import load_model
from tests.support import gaussian, save_model
from tests.trt.qdq_models import FP8, attention, convolution, qdq_model

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")

SHAPES = "--minShapes=x:1x16x8x8 --optShapes=x:1x16x8x8 --maxShapes=x:1x16x8x8"
EXPORTS = (
    "--profilingVerbosity=detailed --separateProfileRun "
    "--exportLayerInfo=m.engine.layers.json --exportProfile=m.engine.profile.json"
)


@pytest.fixture(autouse=True)
def no_tensorrt(install):
    install()


def in_a_shell(script):
    """The exit code, and the options of each call to trtexec."""
    stand_in = r"""trtexec() { printf '%s\0' "$@"; printf '\0'; }; """
    done = subprocess.run(["sh", "-c", stand_in + script], capture_output=True)
    calls = [call.split("\0") for call in os.fsdecode(done.stdout).split("\0\0")[:-1]]
    return done.returncode, [dict(word.partition("=")[::2] for word in call) for call in calls]


def options(model="m.onnx", table=None, **more):
    return in_a_shell(calib.build_commands(model, table, output="m.engine", **more).command)[1][0]


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (
            "--useDLA 1 --plugin-library 'my lib.so'",
            "trtexec --onnx=m.onnx --saveEngine=m.engine --int8 --fp16 --calib=m.cache --useDLACore=1 "
            f"--allowGPUFallback {SHAPES} '--staticPlugins=my lib.so' {EXPORTS}",
        ),
        (
            "--trt-version 8.0.1 --plugin-library a.so",
            f"trtexec --onnx=m.onnx --saveEngine=m.engine --int8 --calib=m.engine.cache {SHAPES} --plugins=a.so",
        ),
        (
            "--arch Orin",
            f"trtexec --onnx=m.onnx --saveEngine=m.engine --int8 --calib=m.cache {SHAPES} {EXPORTS}",
        ),
        (
            "--trt-version 11.4 --fp16",
            f"trtexec --onnx=m.engine.onnx --saveEngine=m.engine {SHAPES} {EXPORTS}",
        ),
        (
            "--arch sm_89",
            f"tensorrt_rtx --onnx=m.engine.onnx --saveEngine=m.engine --computeCapabilities=89 {SHAPES} {EXPORTS}",
        ),
    ],
)
def test_the_line_suits_its_target_and_prepares_its_own_inputs(cli, build, files, words, line):
    *before, last = (
        build("m.cache", "--print-command", *shlex.split(words)).out.splitlines()[-1].split(" && ")
    )
    assert last == line
    for preparation in (each for each in before if each.startswith("calib ")):
        assert cli(*shlex.split(preparation)[1:]).code == 0
    named = dict(word.split("=") for word in shlex.split(last) if "=" in word)
    assert (files / named["--onnx"]).exists()
    if "--calib" in named:
        version = "8001" if "8.0.1" in words else "100300"
        assert calib.Table.read(named["--calib"]).header == f"TRT-{version}-EntropyCalibration2"
    assert not (files / "m.engine").exists()


@pytest.mark.parametrize(
    "damage", ["rm m.cache", ": > m.cache", "echo TRT-100300-MinMaxCalibration > m.cache"]
)
def test_trtexec_never_gets_to_calibrate_on_noise(build, damage):
    script = build("m.cache", "--print-command").out
    code, calls = in_a_shell(script)
    assert (code, [call.get("--calib") for call in calls]) == (0, [None, "m.cache"])
    code, calls = in_a_shell(f"{damage}; {script}")
    assert code != 0
    assert not any("--int8" in call for call in calls)


def test_both_engines_are_built_alike_and_the_last_command_reads_their_files(build):
    lines = json.loads(build("m.cache", "--print-command", "--shapes", "4x16x8x8", "--format", "json").out)
    (engine,), (baseline,) = (in_a_shell(lines[key])[1] for key in ("command", "baseline_command"))
    assert (engine.keys() - baseline.keys(), baseline.keys() - engine.keys()) == (
        {"--int8", "--calib"},
        {"--fp16"},
    )
    assert (baseline["--saveEngine"], baseline["--optShapes"]) == ("m.fp16.engine", engine["--optShapes"])
    assert shlex.split(lines["explain_command"]) == [
        *("calib", "build", "m.onnx", "m.cache"),
        *("--layer-info", engine["--exportLayerInfo"], "--profile", engine["--exportProfile"]),
        *(
            "--baseline-layer-info",
            baseline["--exportLayerInfo"],
            "--baseline-profile",
            baseline["--exportProfile"],
        ),
        *("--shapes", "x:4x16x8x8"),
    ]


@pytest.mark.parametrize("given", [("m.onnx", "m.cache"), ("q.onnx",)])
def test_tensorrt_11_gets_a_float16_model_for_its_baseline(cli, files, given):
    calib.export("m.onnx", "m.cache", "q.onnx", fp16=True)
    line = calib.build_commands(*given, output="m.engine", trt_version="11.1").baseline_command
    preparation, last = line.split(" && ")
    assert cli(*shlex.split(preparation)[1:]).code == 0
    model = load_model(in_a_shell(last)[1][0]["--onnx"])
    assert (model.has_float16, model.has_qdq) == (True, False)


def test_a_qdq_model_s_baseline_is_its_float_model(cli, files):
    calib.export("m.onnx", "m.cache", "q.onnx")
    words = "build", "q.onnx", "-o", "q.engine", "--print-command"
    baseline, engine = in_a_shell(cli(*words).out)[1]
    assert (baseline["--onnx"], "--int8" in baseline, engine["--onnx"]) == ("m.onnx", False, "q.onnx")
    assert ["runs in FP32" in cli(*words, *more).err for more in ([], ["--fp16"])] == [True, False]

    # Another model under the source's name would give a meaningless speed-up.
    (files / "m.onnx").rename("moved.onnx")
    save_model(
        "m.onnx",
        "g (float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] z) { z = Conv(x, w) }",
        w=gaussian(16, 16, 1, 1),
    )
    assert "give --baseline the float model" in cli(*words).err
    assert "other inputs or outputs" in cli(*words, "--baseline", "m.onnx").err
    assert in_a_shell(cli(*words, "--baseline", "moved.onnx").out)[1][0]["--onnx"] == "moved.onnx"


def test_a_script_of_the_lines_does_what_each_line_does_alone(build):
    script = build("m.cache", "--print-command").out
    piped = subprocess.run(
        ["sh"], input=f'trtexec() {{ echo "$2"; }}\n{script}', capture_output=True, text=True
    )
    pasted = [in_a_shell(line)[1][0]["--saveEngine"] for line in script.splitlines()]
    assert piped.stdout.split() == [f"--saveEngine={name}" for name in pasted]
    assert (piped.returncode, pasted) == (0, ["m.fp16.engine", "m.engine"])


@pytest.mark.parametrize(
    ("stated", "target"), [("10.13.3", "10.13"), ("8.6.1", "8.6"), ("8.6.1", None), ("10.3.0", "10")]
)
def test_a_header_that_suits_the_target_is_not_rewritten(files, stated, target):
    calib.Table.read("m.cache").with_header(stated).write("m.cache")
    assert options(table="m.cache", trt_version=target)["--calib"] == "m.cache"


def test_for_tensorrt_11_the_rest_is_float16_if_that_passes_its_check(files, monkeypatch):
    def export_line(**more):
        lines = calib.build_commands("m.onnx", "m.cache", output="e", trt_version="11", **more)
        return lines.command.partition(" && ")[0]

    assert ("--fp16" in export_line(), "--fp16" in export_line(fp16=False)) == (True, False)
    monkeypatch.setattr("calib.quantize.float16._ATTEMPTS", 1)
    monkeypatch.setattr("calib.quantize.float16.FLOAT16_TOLERANCE", 0)
    assert "--fp16" not in export_line()


@pytest.mark.parametrize("missing", ["x", "r"])
def test_layers_without_a_line_are_pinned_in_fp16(files, missing):
    """Without 'r', the first layer lacks only its output's line, and might still read INT8."""
    scales = dict(calib.Table.read("m.cache"))
    assert not {"--fp16", "--layerPrecisions"} & options(table="m.cache").keys()
    calib.Table({name: scale for name, scale in scales.items() if name != missing}).write("m.cache")
    found = options(table="m.cache")
    assert found["--layerPrecisions"] == {"x": "first:fp16", "r": "first:fp16,second:fp16"}[missing]
    assert ("--fp16" in found, found["--precisionConstraints"]) == (True, "prefer")
    assert options(table="m.cache", fp16=False)["--layerPrecisions"].endswith(":fp32")
    assert "--fp16 &&" in calib.build_commands("m.onnx", "m.cache", output="e", trt_version="11").command
    with pytest.raises(calib.CalibError, match="DLA computes only in INT8 and FP16"):
        options(table="m.cache", fp16=False, dla_core=0)
    with pytest.warns(calib.CalibWarning, match="only from 8.4"):
        old = calib.build_commands("m.onnx", "m.cache", output="e", trt_version="8.2").command
    assert ("--fp16" in old, "--layerPrecisions" in old) == (True, False)


@pytest.mark.parametrize(
    "name", ["a\u3000b", "x\u202f[v2] 'y'", "zw\u200cnj\\n $(z) %s", "new\nline", "données*"]
)
def test_the_lines_work_with_any_folder_s_name(cli, files, name):
    (files / name).mkdir()
    model, table = (str((files / each).rename(files / name / each)) for each in ("m.onnx", "m.cache"))
    code, (_, found) = in_a_shell(cli("build", model, table, "-o", f"{name}/e", "--print-command").out)
    assert (code, found["--onnx"], found["--calib"], found["--saveEngine"]) == (0, model, table, f"{name}/e")


@pytest.mark.parametrize("engine", ["m.onnx", "m"])
def test_the_printed_command_never_writes_over_an_input(cli, files, engine):
    outcome = cli("build", "m.onnx", "m.cache", "-o", engine, "--print-command", "--trt-version", "8.5")
    assert (outcome.code, outcome.out) == (2, "")
    assert "is also an input" in outcome.err


@pytest.mark.parametrize(("version", "warns"), [("8.6.1", True), ("10.7.0", True), ("10.8", False)])
def test_older_dla_takes_no_qdq_model(cli, files, version, warns):
    calib.export("m.onnx", "m.cache", "q.onnx")
    outcome = cli("build", "q.onnx", "-o", "e", "--useDLA", 0, "--print-command", "--trt-version", version)
    assert (outcome.code, "DLA does not accept" in outcome.err) == (0, warns)


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        (
            {"stored": FP8},
            "--arch sm_86",
            "is in FP8, which needs a GPU of compute capability 8.9 or later, not sm_86",
        ),
        ({"stored": FP8}, "--useDLA 0 --trt-version 10.16", "8.9 or later, not DLA"),
        (
            {"stored": FP8},
            "--trt-version 8.6",
            "TensorRT 8.6 does not support FP8. Export the model in INT8",
        ),
        ({"dtype": np.float16}, "--trt-version 8.6", "does not support float16 scales in Q/DQ nodes"),
        ({"stored": FP8}, "--trt-version 9.2", "TensorRT 9.2 does not support FP8"),
        ({"stored": FP8}, "--arch Orin", "8.9 or later, not sm_87"),
        ({}, "--trt-version 6.2", "If that is JetPack's number"),
        ({}, "--useDLA 0 --trt-version 11.5", "TensorRT 11.5 does not support DLA on a Jetson"),
        ({}, "--useDLA 0 --trt-version 11.4.1", "needs a model that is float16 already"),
        ({}, "--baseline m.onnx", "cannot give the FP16 engine"),
        ({}, "--useDLA 0 --trt-version 11.3", "TensorRT 11.3 does not support DLA on a Jetson"),
    ],
)
def test_what_the_target_lacks_gets_one_error(build, model, words, message):
    convolution("m.onnx", **model)
    outcome = build("--print-command", *words.split())
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


def test_dla_takes_one_shape(build):
    words = "m.cache", "--print-command", "--useDLA", 0, "--shapes", "2x16x8x8"
    assert build(*words).code == 0
    assert "DLA takes no range of shapes" in build(*words, "--max-shapes", "4x16x8x8").err


@pytest.mark.parametrize(
    ("model", "flags"),
    [({}, {"--int8"}), ({"dtype": np.float16}, {"--int8", "--fp16"}), ({"stored": FP8}, {"--stronglyTyped"})],
)
def test_the_line_allows_the_model_s_own_types(files, model, flags):
    found = options(convolution("m.onnx", **model), trt_version="10.3")
    assert found.keys() & {"--int8", "--fp8", "--fp16", "--stronglyTyped"} == flags


def test_int8_beside_fp8_is_strongly_typed(files):
    text = "g (float[32, 32] x) => (float[32, 32] y) {\n a = MatMul(~x, ~w)\n y = MatMul(~a, ~v)\n}"
    grids = dict.fromkeys("av", (0.05, np.zeros((), FP8)))
    found = options(qdq_model("m.onnx", text, grids=grids, w=gaussian(32, 32), v=gaussian(32, 32)))
    assert found.keys() & {"--int8", "--fp8", "--stronglyTyped"} == {"--stronglyTyped"}


@pytest.mark.parametrize(
    ("make", "model", "words", "too_old", "enough", "lacks"),
    [
        (convolution, {"stored": FP8}, "", "10.1", "10.2", "FP8 convolutions"),
        (attention, {"stored": FP8}, "--arch L4", "10.5", "10.6", "fused FP8 attention on Ada"),
        (attention, {"dtype": np.float32}, "", "8.5", "8.6", "fused INT8 attention"),
    ],
)
def test_a_version_without_the_fast_kernel_draws_a_warning(build, make, model, words, too_old, enough, lacks):
    make("m.onnx", **model)
    old, new = (build("--print-command", *words.split(), "--trt-version", each) for each in (too_old, enough))
    assert (old.code, lacks in old.err, new.code, lacks in new.err) == (0, True, 0, False)


def test_a_line_can_name_only_files(files):
    for model, table in ((onnx.load("m.onnx"), "m.cache"), ("m.onnx", calib.Table.read("m.cache"))):
        with pytest.raises(calib.CalibError, match="give its path"):
            calib.build_commands(model, table, output="e")


def test_a_version_that_may_be_jetpack_s_draws_a_warning(build):
    assert "If that is JetPack's number" in build("m.cache", "--print-command", "--trt-version", "7.2").err
