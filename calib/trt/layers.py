"""Which of an engine's kernels computes each of the model's layers."""

import re
from collections import defaultdict
from collections.abc import Sequence

from calib.trt.kernels import NARROWEST_FIRST, UNKNOWN, Kernel

_SPAN = re.compile(r"\{ForeignNode\[(.*?)\.\.\.(.*)\]\}")


class KernelIndex:
    """Finds kernels by node name. `order`, the model's nodes, places those inside an opaque kernel."""

    def __init__(self, kernels: Sequence[Kernel], order: Sequence[str] = ()) -> None:
        self._named: dict[str, list[Kernel]] = defaultdict(list)
        self._related: dict[str, list[Kernel]] = defaultdict(list)
        self._spanning: dict[str, list[Kernel]] = defaultdict(list)
        places = {name: place for place, name in enumerate(order)}
        for kernel in kernels:
            for name in _names_in(kernel.name):
                self._named[name].append(kernel)
            for name in kernel.nodes:
                self._related[name].append(kernel)
            if not kernel.nodes and (span := _SPAN.match(kernel.name)):
                first, last = (
                    [places[name] for name in _names_in(end) if name in places] for end in span.groups()
                )
                # An end that is not one of the model's nodes is a constant or was added by the parser.
                for name in order[min(first, default=0) : max(last, default=len(order)) + 1]:
                    self._spanning[name].append(kernel)

    def kernel_of(self, node: str) -> Kernel | None:
        """The kernel that does the node's arithmetic.

        The kernels that quantize, pad and rescale around a layer carry its name too, but do not show its precision.
        """
        named, related = self._named[node], self._named[node] + self._related[node]
        candidates = (
            [each for each in named if each.role in ("arithmetic", "attention")]
            or [each for each in related if each.role in ("arithmetic", "attention")]
            or [each for each in related if each.role != "reformat"]
            or related
            or self._spanning[node]
        )
        return min(candidates, key=lambda kernel: NARROWEST_FIRST.index(kernel.precision), default=None)

    def precision_of(self, node: str) -> str:
        """The type of the data that goes into the node's arithmetic, or into the block that holds it."""
        kernel = self.kernel_of(node)
        return UNKNOWN if kernel is None else kernel.precision


def _names_in(kernel_name: str) -> set[str]:
    """A fused kernel's name joins those of its nodes."""
    parts = re.split(r" \+ | \|\| ", re.sub(r"_myl\d+_\d+$", "", kernel_name))
    return {*parts, *(name for part in parts for name in part.split("+"))}
