"""`calib doctor`: what is installed, what works, and how to fix the rest."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from calib.cli.output import Format, FormatOption, columns, show_result
from calib.trt.doctor import (
    COMPONENTS,
    FEATURES,
    Obstacle,
    Part,
    first_arch,
    nvcc_targets,
    obstacles,
    probe_all,
)
from calib.trt.gpus import Arch, parse_arch

EXAMPLE = "calib doctor --gpu Orin"
_REMARKS = {"path": "at {}", "l4t": "Jetson Linux {}", "dla_cores": "DLA cores: {}"}


def command(
    gpu: Annotated[
        str | None,
        Option("--gpu", "--arch", help="Print plugin compiler flags for this GPU: Orin, T4, sm_89..."),
    ] = None,
    format: FormatOption = Format.text,
) -> None:
    """Check which features work on this machine, and say how to fix those that do not."""
    named = None if gpu is None else parse_arch(gpu)
    parts = probe_all()
    arch = named or first_arch(parts)
    found = obstacles(parts, arch)
    lines = *_part_lines(parts), "", *_feature_lines(found), "", *_flag_lines(parts, arch)
    show_result(format, _as_json(parts, found, arch), *lines)


def _as_json(
    parts: Mapping[str, Part], found: Mapping[str, list[Obstacle]], arch: Arch | None
) -> dict[str, Any]:
    return {
        "parts": {
            name: {"version": p.version, "problem": p.problem, **p.details} for name, p in parts.items()
        },
        "features": {
            name: {"works": not each, "obstacles": list(map(asdict, each))} for name, each in found.items()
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
        remarks = [text.format(part.details[key]) for key, text in _REMARKS.items() if part.details.get(key)]
        words = [part.version, *remarks, part.problem and f"broken: {part.problem}"]
        rows.append((COMPONENTS[name].title, ", ".join(filter(None, words)) or "not installed"))
        if name == "driver":
            gpus = part.details.get("gpus", ())
            texts = [f"{gpu['name']}, compute capability {gpu['compute_capability']}" for gpu in gpus]
            rows += [("GPU", text) for text in texts or ["none"]]
    return columns(rows)


def _feature_lines(found: Mapping[str, list[Obstacle]]) -> list[str]:
    rows = [
        ("no" if each else "yes", FEATURES[name][0], "; ".join(obstacle.cause for obstacle in each))
        for name, each in found.items()
    ]
    fixes = {obstacle.cause: obstacle.fix for each in found.values() for obstacle in each}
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
