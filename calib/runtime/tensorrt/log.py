"""Captures TensorRT's log."""

import logging
from dataclasses import dataclass, field
from functools import cache
from typing import Any

TENSORRT_LOG = logging.getLogger("calib.tensorrt")


@dataclass
class Transcript:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layers: str = ""

    def cause(self) -> str:
        """The first error: later ones are its consequences."""
        return " ".join(self.errors[0].split()).rstrip(".") if self.errors else "it gave no reason"


@cache
def logger_for(trt: Any) -> Any:
    """The process's one logger: TensorRT holds on to the first that it is given, and ignores others."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.transcript = Transcript()

        def log(self, severity: Any, message: str) -> None:
            for line in message.splitlines():
                TENSORRT_LOG.debug("%s", line)
            if severity.name.endswith("ERROR"):
                self.transcript.errors.append(message)
            elif severity.name == "WARNING":
                self.transcript.warnings.append(message)
            elif message.startswith(("Layers:", "Engine Layer Information:")):
                self.transcript.layers = message

    return Logger()


def new_transcript(trt: Any) -> Transcript:
    """An empty transcript, which fills with whatever TensorRT says from now on."""
    transcript = logger_for(trt).transcript = Transcript()
    return transcript
