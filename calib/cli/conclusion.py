"""How `eval` and `tune` end: the gates, a verdict with the next command, and the report."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from calib.audit.commands import command, ending_in
from calib.cli.invocation import Invocation
from calib.cli.options.data import StreamOptions
from calib.cli.options.device import DeviceOptions
from calib.cli.options.scoring import reading
from calib.cli.output import FINDING, complain
from calib.errors import warn
from calib.metrics.gates import Figures, Gates, is_all_float
from calib.metrics.verdict import GOOD, POOR, Verdict, best_of, verdict_on

if TYPE_CHECKING:
    from calib.model.model import Model
    from calib.stream.batch_stream import BatchStream
    from calib.workflows.side_by_side import Outcome
    from calib.workflows.tune import Tuning

# The flags that say how to read the data and run the model, which `eval` and `tune` share.
_SHARED = {
    *(each.name for group in (StreamOptions, DeviceOptions) for each in fields(group)),
    *("task", "decode", "confidence"),
}
_FEWEST_TO_TUNE = 4
_ON_AN_ENGINE = "Before you ship it, build an engine and judge that too."


class Conclusion:
    """`context` is the running command's. Both endings give the JSON keys `missed` and `verdict`."""

    def __init__(self, context: typer.Context, model: "Model", stream: "BatchStream", gates: Gates) -> None:
        self._given, self._model, self._stream, self._gates = Invocation(context), model, stream, gates

    def of_evaluation(self, outcomes: Sequence["Outcome"], sensitivity: Sequence[Figures]) -> dict[str, Any]:
        results = [each.figures for each in outcomes]
        missed = [self._gates.missed(each) for each in results]
        verdicts = [
            verdict_on(each, misses_a_gate=bool(own)) for each, own in zip(results, missed, strict=True)
        ]
        best = best_of(results, verdicts)
        others = " ".join(each.headline for place, each in enumerate(verdicts) if place != best)
        aside = others and f" It is the best of the {len(results)}. {others}"
        ending = {
            "missed": [line for lines in missed for line in lines],
            "verdict": _described(verdicts[best], *self._after_eval(verdicts[best], results[best]), aside),
        }
        again = self._given.command("eval", [str(self._given["quantized"])], self._given.parameters)
        self._report(outcomes, command=again, sensitivity=sensitivity, **ending)
        return ending

    def of_tuning(self, tuning: "Tuning", choices: Figures, where: DeviceOptions) -> dict[str, Any]:
        """Judges the files that `tune` has written, on its held-out samples, by its scoring `choices`."""
        from calib.metrics.rules import Rules, labelled
        from calib.runtime.choice import choose_device
        from calib.runtime.workload import Workload
        from calib.workflows.sensitivity import sensitivity
        from calib.workflows.side_by_side import side_by_side

        given, figures = self._given, tuning.to_dict()
        made = (given["export"], tuning.model), (given["output"], tuning.table)
        written = [(str(path), each) for path, each in made if path]
        rules = Rules(**{key: value for key, value in choices.items() if key != "labels"})
        stream, rules = labelled(self._model, self._stream, choices["labels"], rules)
        workload = Workload(self._model, stream, 1 + len(written), len(tuning._held_out))
        device = choose_device(**where.arguments(), workload=workload)
        outcomes = side_by_side(self._model, written, stream, rules, device, samples=tuning._held_out)
        main, table = outcomes[0].figures, outcomes[-1].figures
        missed = self._gates.missed(main)
        if figures["met"] is False:
            missed.append(f"The drop is {figures['drop']:.4g}, above --max-drop {given['max_drop']:g}.")
        if given["output"] and (of_table := verdict_on(table)).grade == POOR:
            warn(f"{of_table.headline} {of_table.evidence} Most of tune's gains fit only in a Q/DQ model.")
        verdict = verdict_on(main, misses_a_gate=bool(missed))
        ending = {"missed": missed, "verdict": _described(verdict, *self._after_tune(verdict, main))}
        layers: Sequence[Any] = ()
        if given["report"] and self._stream.count and not main["layers_fp8"]:
            ranked = sensitivity(
                self._model, tuning.table, self._stream, **reading(choices), **where.arguments()
            )
            layers = ranked.to_frame().to_dict("records")
        again = given.command("tune", (), given.parameters)
        self._report(
            outcomes,
            command=again,
            sensitivity=layers,
            tuning=figures | {"has_table": bool(given["output"])},
            **ending,
        )
        return ending

    def _after_eval(self, verdict: Verdict, figures: Figures) -> tuple[str, str | None]:
        given, name = self._given, figures["name"]
        is_table = figures["as"] == "cache" or not name.endswith(".onnx")
        if figures["as"] == "engine":
            advice = "Give its table or Q/DQ model to --compare, to see whether the build is the cause."
            return "Nothing is left to do." if verdict.grade == GOOD else advice, None
        if given["float_model"] and name == str(given["quantized"]):
            advice = "Give its Q/DQ model to --compare, to see whether the cache is the cause."
            return _ON_AN_ENGINE if verdict.grade == GOOD else advice, None
        if verdict.grade == GOOD and is_table and Path(name).is_file():
            export = command("export", str(given["model"]), name, "-o", given.new_file("int8", ".onnx"))
            return f"{_ON_AN_ENGINE} TensorRT 11 needs it as a Q/DQ model.", export
        if verdict.grade == GOOD:
            return _ON_AN_ENGINE, None
        if figures.get("detections_fp32") == 0:
            return "Check the preprocessing and --confidence.", None
        export_flag = "--export", given.new_file("tuned", ".onnx")
        if is_table or is_all_float(figures):
            table = ("-o", given.new_file("tuned", ".cache")) if suits_a_table(self._model) else ()
            advice, flags = "Let tune search for a better one", table
        else:
            advice, flags = (
                "Let tune search for a better one, with a few layers in float",
                ("--max-float", "3"),
            )
        source = "" if self._stream.dataset else " (give it your calibration data, if this is not that)"
        return f"{advice}{source}.", self._command("tune", (), _SHARED, *flags, *export_flag)

    def _after_tune(self, verdict: Verdict, figures: Figures) -> tuple[str, str | None]:
        given, name = self._given, figures["name"]
        if verdict.grade == GOOD or not verdict.is_sure:
            # A dataset file has the labels of its other split itself.
            where, labels = (
                ("the val split", ())
                if self._stream.dataset
                else ("data that it was not fitted to, in place of this", ("labels",))
            )
            judge = self._command("eval", [name], {*_SHARED, "metric", *labels})
            return f"Judge it on {where}.", judge if Path(name).is_file() else None
        kept = given.parameters - {"output", "export", "report"}
        export = "--export", given.new_file("tuned", ".onnx")
        if not given["export"]:
            return "A Q/DQ model keeps gains that a table cannot.", self._command("tune", (), kept, *export)
        if figures["layers_int8"] + figures["layers_fp8"] <= 1:
            return "Nearly every layer is in float already. Give more samples, or keep the float model.", None
        so_far = given["max_float"] or (0 if given["max_drop"] is None else figures["layers_float"])
        # Under --max-drop, tune stops at the fewest layers that meet it.
        kept, more = kept - {"max_float", "max_drop"}, ("--max-float", str(2 * so_far + 3))
        advice = "Leave more of the sensitive layers in float."
        return advice, self._command("tune", (), kept, *more, *export)

    def _command(self, name: str, subject: Sequence[str], kept: Collection[str], *more: str) -> str | None:
        """None where the data cannot be read again, or is too little."""
        is_enough = (self._stream.count or 0) >= _FEWEST_TO_TUNE
        return self._given.command(name, subject, kept, *more) if is_enough else None

    def _report(self, outcomes: Sequence["Outcome"], **contents: Any) -> None:
        if path := self._given["report"]:
            from calib.report.evaluation import write_evaluation_report

            write_evaluation_report(path, outcomes, model=Path(self._given["model"]).name, **contents)


def suits_a_table(model: "Model") -> bool:
    """Not a transformer, whose residuals, norms and masks a cache would round too."""
    from calib.graph.patterns.layers import find_layers, is_transformer

    return not is_transformer(find_layers(model.ir.graph))


def verdict_lines(verdict: Figures) -> list[str]:
    return [
        "",
        f"{verdict['headline']} {verdict['evidence']}",
        ending_in(verdict["remedy"], verdict["command"]),
    ]


def exit_if_missed(missed: Sequence[str]) -> None:
    for line in missed:
        complain("missed", line)
    if missed:
        raise typer.Exit(FINDING)


def _described(verdict: Verdict, remedy: str, next_command: str | None, aside: str = "") -> dict[str, Any]:
    words = {"headline": verdict.headline, "evidence": verdict.evidence + aside, "remedy": remedy}
    return {"grade": verdict.grade, **words, "command": next_command}
