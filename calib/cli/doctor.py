"""`calib doctor`: what is installed, what works, and how to fix the rest."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from calib.cli.output import Format, FormatOption, columns, show_result
from calib.trt.doctor import TITLES, Feature, features, first_arch, nvcc_targets
from calib.trt.gpus import Arch, parse_arch
from calib.trt.probes import Part, probe_all

EXAMPLE = "calib doctor --gpu Orin"
_REMARKS = {"path": "at {}", "cuda": "for CUDA {}", "l4t": "Jetson Linux {}", "dla_cores": "DLA cores: {}"}


def command(
    gpu: Annotated[
        str | None,
        Option("--gpu", "--arch", help="Print plugin compiler flags for this GPU: Orin, T4, sm_89..."),
    ] = None,
    format: FormatOption = Format.text,
) -> None:
    """Check which features work on this machine, and say how to fix those that do not."""
    named = None if gpu is None else parse_arch(gpu)
    parts = {"python": Part(platform.python_version(), details={"path": sys.executable}), **probe_all()}
    found, arch = features(parts, named), named or first_arch(parts)
    lines = *_part_lines(parts), "", *_feature_lines(found), "", *_flag_lines(parts, arch)
    show_result(format, _as_json(parts, found, arch), *lines)


def _as_json(parts: Mapping[str, Part], found: list[Feature], arch: Arch | None) -> dict[str, Any]:
    return {
        "parts": {
            name: {"version": p.version, "problem": p.problem, **p.details} for name, p in parts.items()
        },
        "features": {
            feature.name: {"works": not feature.obstacles, "obstacles": list(map(asdict, feature.obstacles))}
            for feature in found
        },
        "plugin_flags": arch
        and {
            "compute_capability": arch.capability,
            "gpu_archs": str(arch.number),
            "gencode": arch.gencode,
            "nvcc_can_target": nvcc_targets(parts, arch),
        },
    }


def _part_lines(parts: Mapping[str, Part]) -> list[str]:
    rows = []
    for name, part in parts.items():
        words = [part.version, *_remarks(name, part), part.problem and f"broken: {part.problem}"]
        rows.append((TITLES[name], ", ".join(filter(None, words)) or "not installed"))
        if name == "driver":
            gpus = part.details.get("gpus", ())
            texts = [f"{gpu['name']}, compute capability {gpu['compute_capability']}" for gpu in gpus]
            rows += [("GPU", text) for text in texts or ["none"]]
    return columns(rows)


def _remarks(name: str, part: Part) -> list[str]:
    remarks = [text.format(part.details[key]) for key, text in _REMARKS.items() if part.details.get(key)]
    return ["CPU only"] if name == "torch" and part.works and not remarks else remarks


def _feature_lines(found: list[Feature]) -> list[str]:
    rows = [
        ("no" if feature.obstacles else "yes", feature.title, "; ".join(o.cause for o in feature.obstacles))
        for feature in found
    ]
    # Each cause gets one fix. That of the first feature is the strictest, so it also serves the later ones.
    fixes: dict[str, str] = {}
    for feature in found:
        for obstacle in feature.obstacles:
            fixes.setdefault(obstacle.cause, obstacle.fix)
    advice = ["", "To fix:", *columns(("", cause, fix) for cause, fix in fixes.items())] if fixes else []
    return [*columns(rows), *advice]


def _flag_lines(parts: Mapping[str, Part], arch: Arch | None) -> list[str]:
    if arch is None:
        return ["For the flags that compile plugins, name a GPU: calib doctor --gpu Orin"]
    nvcc = parts["nvcc"]
    verdict = f", which nvcc {nvcc.version} {'can' if nvcc_targets(parts, arch) else 'cannot'} target"
    return [
        f"To compile plugins for compute capability {arch.capability}{verdict if nvcc.works else ''}:",
        f"  cmake -DGPU_ARCHS={arch.number} -DCMAKE_CUDA_ARCHITECTURES={arch.number}",
        f"  nvcc {arch.gencode}",
    ]
