"""The page and the Markdown of anything that has them, for Python's users."""

from calib.audit.diff import Diff
from calib.audit.drift import Drift
from calib.errors import CalibError
from calib.files import PathLike
from calib.quantize.result import Result
from calib.report import result
from calib.report.diff import diff_markdown, write_diff_report
from calib.report.drift import drift_markdown, write_drift_report


def write_report(path: PathLike, subject: Result | Diff | Drift) -> None:
    """Write the page of what `calibrate`, `evaluate`, `tune` or `diff` returned.

    Example:
        calib.write_report("model.html", calib.evaluate("model.onnx", "model.cache", images))
    """
    if isinstance(subject, Diff):
        write_diff_report(path, subject)
    elif isinstance(subject, Drift):
        write_drift_report(path, subject)
    else:
        result.write_report(path, _checked(subject))


def to_markdown(subject: Result | Diff | Drift) -> str:
    """A short summary of what `calibrate`, `evaluate`, `tune` or `diff` returned. It holds no sample."""
    if isinstance(subject, Diff):
        return "\n".join(diff_markdown(subject)) + "\n"
    if isinstance(subject, Drift):
        return "\n".join(drift_markdown(subject)) + "\n"
    return result.markdown(_checked(subject))


def _checked(subject: object) -> Result:
    if not isinstance(subject, Result):
        raise CalibError(
            f"A {type(subject).__name__} has no report. Give what calibrate, evaluate, tune or diff returned."
        )
    return subject
