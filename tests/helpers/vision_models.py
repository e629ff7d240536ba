"""Image models in plain PyTorch, and their export."""

import functools
import warnings

import torch
from torch import nn
from torch.nn import functional


def _unit(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = _unit(inputs, outputs, stride=stride)
        self.second = _unit(outputs, outputs, activation=nn.Identity)
        self.shortcut = nn.Identity()
        if stride > 1:
            self.shortcut = _unit(inputs, outputs, 1, stride, activation=nn.Identity)

    def forward(self, x):
        return torch.relu(self.second(self.first(x)) + self.shortcut(x))


class ResNet18(nn.Module):
    """All eighteen layers. The original's `width` is 64."""

    def __init__(self, width=4, classes=5):
        super().__init__()
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.stem = nn.Sequential(_unit(3, width, 7, 2), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(BasicBlock, widths, widths[1:]))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x):
        return self.fc(functional.adaptive_avg_pool2d(self.blocks(self.stem(x)), 1).flatten(1))


class MobileNetBlock(nn.Module):
    """An inverted residual with squeeze-and-excitation, then a depthwise step down."""

    def __init__(self):
        super().__init__()
        self.expand = _unit(3, 12, 1, activation=nn.ReLU6)
        self.depthwise = _unit(12, 12, 5, groups=12, activation=nn.Hardswish)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            *(nn.Conv2d(12, 4, 1), nn.ReLU(), nn.Conv2d(4, 12, 1), nn.Hardsigmoid()),
        )
        self.project = _unit(12, 3, 1, activation=nn.Identity)
        self.down = _unit(3, 6, stride=2, groups=3, activation=nn.Hardswish)

    def forward(self, x):
        wide = self.depthwise(self.expand(x))
        return self.down(x + self.project(wide * self.gate(wide)))


class UNet(nn.Module):
    """Three levels, with a different way down and up at each."""

    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.down3 = _unit(3, 4), _unit(4, 6), _unit(6, 6)
        self.bottom = nn.Sequential(
            nn.Conv2d(6, 8, 3, 2, padding=2, dilation=2), nn.GroupNorm(2, 8), nn.SiLU()
        )
        self.up3, self.up2, self.up1 = _unit(14, 6), _unit(12, 6), _unit(8, 4)
        self.transposed = nn.ConvTranspose2d(6, 4, 2, 2)
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        first = self.down1(x)
        second = self.down2(functional.max_pool2d(first, 2))
        third = self.down3(functional.avg_pool2d(second, 2))
        x = functional.interpolate(self.bottom(third), scale_factor=2.0)
        x = self.up3(torch.cat([x, third], 1))
        x = functional.interpolate(x, second.shape[2:], mode="bilinear")
        x = self.up2(torch.cat([x, second], 1))
        return self.head(self.up1(torch.cat([self.transposed(x), first], 1)))


def seeded(kind):
    """A model in evaluation mode, whose norms are far from the identity that they start as."""
    torch.manual_seed(0)
    model = kind().eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm):
            for name, tensor in layer.state_dict().items():
                if name in ("weight", "running_var"):
                    tensor.uniform_(0.5, 1.5)
                elif name in ("bias", "running_mean"):
                    tensor.normal_(0, 0.2)
    return model


def export(model, folder, *, dynamo):
    """Two files for any batch and image size: with the weights as they are, and optimized."""
    plain, optimized = folder / "plain.onnx", folder / "optimized.onnx"
    run = functools.partial(
        torch.onnx.export,
        model,
        (torch.randn(2, 3, 64, 96),),
        input_names=["x"],
        output_names=["y"],
        dynamo=dynamo,
        verbose=False,
    )
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
            program = run(dynamic_shapes=(sizes,), optimize=False)
            program.save(plain)
            program.optimize()
            program.save(optimized)
        else:
            axes = {"x": {0: "batch", 2: "height", 3: "width"}}
            mode = torch.onnx.TrainingMode.PRESERVE
            for path, fold in ((plain, False), (optimized, not model.training)):
                run(path, dynamic_axes=axes, training=mode, do_constant_folding=fold)
    return plain, optimized
