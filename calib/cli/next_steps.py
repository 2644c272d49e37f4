"""What `eval` and `tune` advise after their verdicts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from calib.audit.commands import FEWEST_TO_TUNE, Remedy, command
from calib.cli.invocation import READING, Invocation
from calib.judge.gates import Figures, is_all_float, is_blank, quantized_layers
from calib.judge.verdict import GOOD, Verdict

if TYPE_CHECKING:
    from calib.data.batch_stream import BatchStream
    from calib.graph.model import Model

_SHARED = {*READING, "task", "decode", "confidence"}
_CHECK_THE_DATA = "Check the data and the preprocessing."
_ON_AN_ENGINE = "Before you ship it, build an engine and evaluate that too."


@dataclass(frozen=True)
class NextSteps:
    given: Invocation
    model: "Model"
    stream: "BatchStream"

    def after_eval(self, verdict: Verdict, figures: Figures) -> Remedy:
        given, name, is_good = self.given, figures["name"], verdict.grade == GOOD
        if is_blank(figures):
            return _CHECK_THE_DATA, None
        is_table = figures["as"] == "cache" or not name.endswith(".onnx")
        if figures["as"] == "engine":
            advice = "Pass its table or Q/DQ model to --compare, to see whether the build causes the loss."
            return "No action is needed." if is_good else advice, None
        if given["float_model"] and name == str(given["quantized"]):
            advice = "Pass its Q/DQ model to --compare, to see whether the conversion causes the loss."
            return _ON_AN_ENGINE if is_good else advice, None
        if is_good and is_table and Path(name).is_file():
            export = command("export", str(given["model"]), name, "-o", given.new_file("int8", ".onnx"))
            return f"{_ON_AN_ENGINE} TensorRT 11 needs it as a Q/DQ model.", export
        if is_good:
            return _ON_AN_ENGINE, None
        if figures.get("detections_fp32") == 0:
            return "Check the preprocessing and --confidence.", None
        advice, flags = "Use calib tune to search for a more accurate model", []
        if not (is_table or is_all_float(figures)):
            advice, flags = f"{advice}, with a few layers in float", ["--max-float", "3"]
        elif suits_a_table(self.model):
            flags = ["-o", given.new_file("tuned", ".cache")]
        for pattern in given.in_recipe("tune").get("exclude", ()):
            flags += ["--exclude", pattern]
        advice += (
            "." if self.stream.dataset else ". If you have separate calibration data, put it in this command."
        )
        return advice, self._command(
            "tune", (), _SHARED, *flags, "--export", given.new_file("tuned", ".onnx")
        )

    def after_tune(self, verdict: Verdict, figures: Figures) -> Remedy:
        given, name = self.given, figures["name"]
        if is_blank(figures):
            return _CHECK_THE_DATA, None
        if verdict.grade == GOOD or not verdict.is_sure:
            advice, kept = "Evaluate it on the val split.", {*_SHARED, "metric"}
            if not self.stream.dataset:  # A dataset file brings the labels of its val split itself.
                advice, kept = (
                    "Evaluate it on data that tune has not seen, by replacing the data in this command.",
                    {*kept, "labels"},
                )
            return advice, self._command("eval", [name], kept) if Path(name).is_file() else None
        kept = given.parameters - {"output", "export", "report"}
        export = "--export", given.new_file("tuned", ".onnx")
        if not given["export"]:
            return "Write a Q/DQ model, which keeps gains that a table cannot.", self._command(
                "tune", (), kept, *export
            )
        if quantized_layers(figures) <= 1:
            return "Nearly every layer is in float already. Give more samples, or keep the float model.", None
        so_far = given["max_float"] or (0 if given["max_drop"] is None else figures["layers_float"])
        # With --max-drop, tune would stop at the fewest float layers that meet it.
        kept, more = kept - {"max_float", "max_drop"}, ("--max-float", str(2 * so_far + 3))
        return "Leave more of the sensitive layers in float.", self._command("tune", (), kept, *more, *export)

    def _command(self, name: str, subject: Sequence[str], kept: Collection[str], *more: str) -> str | None:
        """None if the data cannot be read again, or has too few samples."""
        is_enough = (self.stream.count or 0) >= FEWEST_TO_TUNE
        return self.given.command(name, subject, kept, *more) if is_enough else None


def suits_a_table(model: "Model") -> bool:
    """False for a transformer, because a calibration cache also quantizes its residuals, norms and masks."""
    from calib.graph.patterns.layers import find_layers, is_transformer

    return not is_transformer(find_layers(model.ir.graph))


def verdict_json(verdict: Verdict, remedy: Remedy, more_evidence: str = "") -> Figures:
    words = {"headline": verdict.headline, "evidence": verdict.evidence + more_evidence}
    return {"grade": verdict.grade, **words, "remedy": remedy[0], "command": remedy[1]}
