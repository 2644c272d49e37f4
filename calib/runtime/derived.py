"""A weight that is computed from another one, by whichever device runs the model."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir


class DerivedWeight(ir.LazyTensor):
    """`function` of `source`, with the same shape and type. It is computed on first use."""

    def __init__(self, source: ir.TensorProtocol, function: Callable[[np.ndarray], np.ndarray]) -> None:
        shape = ir.Shape(source.shape.numpy())
        super().__init__(
            lambda: ir.tensor(np.asarray(function(source.numpy()), order="C")),
            source.dtype,
            shape,
            cache=True,
        )
        self.source, self.function = source, function
