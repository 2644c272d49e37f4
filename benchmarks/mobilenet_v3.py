"""Export timm's MobileNetV3-Small for table_warnings.py. It needs torch, huggingface_hub and safetensors."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

# The blocks, as timm names them. The first of each stage has a stride of 2, except in stage 3.
BLOCKS = ("0.0", "1.0", "1.1", "2.0", "2.1", "2.2", "3.0", "3.1", "4.0", "4.1", "4.2")


class MobileNetV3(nn.Module):
    """Built from the checkpoint's weights alone, because timm needs torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = load_file(hf_hub_download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors"))

    def conv(self, x: Tensor, name: str, norm: str | None = None, stride: int = 1) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if norm:
            gain = self.weights[f"{norm}.weight"] / (self.weights[f"{norm}.running_var"] + 1e-5).sqrt()
            bias = self.weights[f"{norm}.bias"] - gain * self.weights[f"{norm}.running_mean"]
            weight = weight * gain[:, None, None, None]
        groups = len(weight) if name.endswith("_dw") else 1
        return functional.conv2d(x, weight, bias, stride, int(weight.shape[-1]) // 2, groups=groups)

    def block(self, x: Tensor, number: str) -> Tensor:
        name, stride = f"blocks.{number}", 2 if number.endswith(".0") and number != "3.0" else 1
        activation = functional.relu if number < "2" else functional.hardswish
        is_first = number == "0.0"
        y = x if is_first else activation(self.conv(x, f"{name}.conv_pw", f"{name}.bn1"))
        y = activation(self.conv(y, f"{name}.conv_dw", f"{name}.bn{2 - is_first}", stride))
        if f"{name}.se.conv_reduce.weight" in self.weights:
            squeezed = self.conv(functional.adaptive_avg_pool2d(y, 1), f"{name}.se.conv_reduce").relu()
            y = y * functional.hardsigmoid(self.conv(squeezed, f"{name}.se.conv_expand"))
        y = self.conv(y, f"{name}.conv_pw{'' if is_first else 'l'}", f"{name}.bn{3 - is_first}")
        return y if number.endswith(".0") else x + y

    def forward(self, x: Tensor) -> Tensor:
        x = functional.hardswish(self.conv(x, "conv_stem", "bn1", 2))
        for number in BLOCKS:
            x = self.block(x, number)
        x = functional.hardswish(self.conv(x, "blocks.5.0.conv", "blocks.5.0.bn1"))
        x = functional.hardswish(self.conv(functional.adaptive_avg_pool2d(x, 1), "conv_head")).flatten(1)
        return functional.linear(x, self.weights["classifier.weight"], self.weights["classifier.bias"])


def export(path: Path) -> None:
    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(MobileNetV3().eval(), example, str(path), dynamo=False, opset_version=17)
