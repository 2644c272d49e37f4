"""Pages and Markdown, for Python's users. A result's renderers are slow to import, so each waits until needed."""

from typing import TYPE_CHECKING

from calib.audit.diff import Diff
from calib.files import PathLike
from calib.report.diff import diff_markdown, write_diff_report

if TYPE_CHECKING:
    from calib.quantize.result import Result


def write_report(path: PathLike, subject: "Result | Diff") -> None:
    """Write the page of a diff, or of the result of `calibrate`, `evaluate` or `tune`.

    Example:
        calib.write_report("model.html", calib.evaluate("model.onnx", "model.cache", images))
    """
    if isinstance(subject, Diff):
        write_diff_report(path, subject)
    else:
        from calib.report import result

        result.write_report(path, subject)


def to_markdown(subject: "Result | Diff") -> str:
    """A short summary of a diff or a result, for a pull request. It holds none of the data."""
    if isinstance(subject, Diff):
        return "\n".join(diff_markdown(subject)) + "\n"
    from calib.report import result

    return result.markdown(subject)
