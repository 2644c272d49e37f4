"""What `calib run` writes beside the table, for DLA and DeepStream."""
# ruff: noqa: RUF009 (the calls make dataclass fields)

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from calib.cli.options.groups import flags_of
from calib.cli.options.preprocessing import PreprocessingOptions
from calib.errors import CalibError, notify
from calib.files import read_bytes, write_bytes

if TYPE_CHECKING:
    from calib.graph.model import Model
    from calib.quantize.float_model import Stripped

_flag = flags_of("DLA and DeepStream")


@dataclass(frozen=True)
class DeploymentOptions:
    float_model: Path | None = _flag(
        "Convert a Q/DQ model for DLA: write it here without Q/DQ nodes, and put their scales in the table."
    )
    nvinfer: Path | None = _flag("Write DeepStream's nvinfer settings for this table and preprocessing here.")

    def outputs(self, table: Path | None) -> tuple[Path | None, Path | None]:
        if table is None and (self.float_model or self.nvinfer):
            raise CalibError("--float-model and --nvinfer need a table. Give -o, or leave out --shard.")
        return self.float_model, self.nvinfer

    def stripped(self, model: "Model") -> "Stripped | None":
        if self.float_model is None:
            return None
        from calib.quantize.float_model import strip_qdq

        stripped = strip_qdq(model)
        # The statistics record this name, and later commands are suggested for it.
        return replace(stripped, model=replace(stripped.model, name=str(self.float_model)))

    def nvinfer_text(self, model: "Model", source: PreprocessingOptions, table: Path | None) -> str:
        """The table's path is absolute, since nvinfer looks for a relative one beside the user's own config."""
        if self.nvinfer is None or table is None:
            return ""
        from calib.data.nvinfer import nvinfer_lines

        if (preprocess := source.preprocessing()) is None:
            raise CalibError("--nvinfer needs to know the preprocessing. Give --preset or --preprocess.")
        lines = nvinfer_lines(preprocess, table.absolute(), model.inputs)
        old = read_bytes(self.nvinfer).decode(errors="replace").splitlines() if self.nvinfer.is_file() else []
        if not _keys(old) <= {*_keys(lines), "infer-dims", ""}:
            raise CalibError(
                f"{self.nvinfer} holds other settings, which would be lost. "
                "Name a new file, and copy its lines into your config."
            )
        return "".join(f"{line}\n" for line in lines)

    def write(self, model: "Model", nvinfer_text: str) -> None:
        from calib.graph.saving import save

        if self.float_model:
            save(model.ir, self.float_model, keep=model.weight_files)
            notify(f"Wrote {self.float_model}. The table fits this model only.", expected=True)
        if self.nvinfer:
            write_bytes(self.nvinfer, nvinfer_text.encode(errors="surrogateescape"))
            notify(f"Wrote {self.nvinfer}. Copy its lines into your nvinfer config.", expected=True)


def _keys(lines: list[str]) -> set[str]:
    return {line.partition("=")[0] for line in lines}
