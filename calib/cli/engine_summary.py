"""What `calib build` reports about an engine, as text, JSON and HTML."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.audit.formatting import percent
from calib.audit.names import shortened
from calib.cli.output import Format, columns, show_result
from calib.text import counted
from calib.trt.kernels import by_precision, in_words

if TYPE_CHECKING:
    from calib.trt.explain import Explanation

_MOST_FALLBACKS, _MOST_KERNELS = 20, 5


def present(
    engine: "Explanation", name: Path, lead: str, facts: dict[str, Any], report: Path | None, format: Format
) -> None:
    if report is not None:
        from calib.report.page import write_page

        write_page(report, "build.html", name=str(name), lead=lead, engine=engine)
    show_result(format, facts | _as_json(engine), lead, *_summary(engine), *_details(engine))


def _as_json(engine: "Explanation") -> dict[str, Any]:
    return {
        "int8_layers": sum(layer.precision == "int8" for layer in engine.layers),
        "fallbacks": [layer.name for layer in engine.fallbacks],
        "layers": [asdict(layer) for layer in engine.layers],
        "multiply_add_shares": engine.shares,
        "attention": [asdict(block) for block in engine.attention],
        "kernels": [
            {"name": each.name, "role": each.role, "precision": each.precision, "ms": each.ms}
            for each in engine.kernels
        ],
        "findings": [asdict(finding) for finding in engine.findings],
    }


def _summary(engine: "Explanation") -> Iterator[str]:
    yield f"Of {counted(len(engine.layers), 'weighted layer')}: {by_precision(engine.layers) or 'none'}."
    shares = [f"{percent(share)} {in_words(name)}" for name, share in engine.shares.items()]
    if uncounted := sum(layer.multiply_adds is None for layer in engine.layers):
        shares.append(f"not counted for {counted(uncounted, 'layer')} of unknown size")
    if shares:
        yield f"Multiply-adds: {', '.join(shares)}."
    if engine.attention:
        fused = [block for block in engine.attention if block.fused]
        kinds = f" ({by_precision(fused)})" if fused else ""
        yield f"Attention: {len(fused):,} of {counted(len(engine.attention), 'block')} fused{kinds}."
    if others := engine.with_role("other"):
        yield f"Other kernels: {by_precision(others)}."
    if engine.ms:
        yield f"Time: {engine.ms:.3g} ms, as the sum of the kernels' times."


def _details(engine: "Explanation") -> Iterator[str]:
    if fallbacks := engine.fallbacks:
        yield f"Fell back from {'FP8' if 'fp8' in engine.shares else 'INT8'}:"
        yield from columns(("", layer.precision.upper(), layer.name) for layer in fallbacks[:_MOST_FALLBACKS])
        if len(fallbacks) > _MOST_FALLBACKS:
            yield f"  ... and {len(fallbacks) - _MOST_FALLBACKS:,} more (--format json lists all)"
    if engine.ms:
        slowest = sorted(engine.kernels, key=lambda kernel: -(kernel.ms or 0))[:_MOST_KERNELS]
        yield "Slowest kernels:"
        rows = (("", f"{k.ms or 0:.3f} ms", k.precision.upper(), shortened(k.name, 80)) for k in slowest)
        yield from columns(rows, right=[1])
    for finding in engine.findings:
        yield from ("", f"{finding.severity}: {finding.message}", f"  {finding.remedy}")
