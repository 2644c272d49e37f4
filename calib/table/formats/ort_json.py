"""ONNX Runtime's calibration.json: `data.<name>.lowest` and `.highest`, or in older ones `[min, max]`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from calib.errors import CalibError
from calib.table.formats.contents import Contents, excerpt
from calib.table.formats.json_text import JsonObject
from calib.table.scale import range_text, scale_of
from calib.text import counted


def read(document: JsonObject, source: str) -> Contents:
    if document.keys() & {"CLS", "calibration_method"} and isinstance(document.get("data"), JsonObject):
        document = document["data"]
    entries, asymmetric = [], 0
    for name, value in document.pairs:
        lowest, highest = map(_number, _ends(value))
        if lowest is None or highest is None:
            raise CalibError(
                f"{source}: {excerpt(name)} has no [min, max] and no lowest and highest. "
                "Give JSON that calib or ONNX Runtime's calibrator wrote."
            )
        peak = math.nan if math.isnan(lowest) or math.isnan(highest) else max(abs(lowest), abs(highest))
        entries.append((name, scale_of(peak)))
        asymmetric += lowest != -highest and not math.isnan(peak)
    loss = f"TensorRT's ranges are symmetric, so only the larger end is kept for {counted(asymmetric, 'tensor')}."
    return Contents(entries, losses=[loss] if asymmetric else [])


def write(scales: Mapping[str, float], header: str) -> bytes:
    def array(value: float) -> dict[str, Any]:
        return {"data": [value], "dtype": "float32", "CLS": "numpy.array"}

    ranges = {name: abs(float(range_text(scale))) for name, scale in scales.items()}
    document = {
        "CLS": "TensorsData",
        "data": {
            name: {"lowest": array(-range_), "highest": array(range_), "CLS": "TensorData"}
            for name, range_ in ranges.items()
        },
        # ONNX Runtime holds bare ranges under this method; the others carry histograms too.
        "calibration_method": {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"},
    }
    return json.dumps(document).encode() + b"\n"


def _ends(value: Any) -> tuple[Any, Any]:
    if isinstance(value, dict):
        return value.get("lowest"), value.get("highest")
    if isinstance(value, list) and len(value) in (2, 4):
        return value[0], value[1]
    return None, None


def _number(value: Any) -> float | None:
    if isinstance(value, dict):
        value = value.get("data")
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, float) else None
