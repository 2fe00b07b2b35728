"""The benchmark's networks that torchvision does not give as a function of tensors to a tensor."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Wrapped(nn.Module):
    def __init__(self, inner: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self._call = inner, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._call(self.inner, *inputs)


def minilm() -> nn.Module:
    """The architecture of all-MiniLM-L6-v2."""
    from transformers import BertConfig, BertModel

    def call(bert: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
        # A mask of four axes is used as it is. Building it otherwise would read it on the host.
        bias = (1 - mask[:, None, None].to(bert.dtype)) * torch.finfo(bert.dtype).min
        return bert(tokens, bias, torch.zeros_like(tokens)).last_hidden_state

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return Wrapped(BertModel(BertConfig(**sizes), add_pooling_layer=False), call)


def wav2vec2() -> nn.Module:
    """The base model, with its head for 32 letters."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    def call(model: nn.Module, sound: Tensor) -> Tensor:
        encoder = model.wav2vec2.encoder
        features = model.wav2vec2.feature_extractor(sound).transpose(1, 2)
        x = model.wav2vec2.feature_projection(features)[0]
        x = encoder.layer_norm(x + encoder.pos_conv_embed(x))
        # The encoder's own loop would build a mask, which slows PyTorch's attention.
        for layer in encoder.layers:
            x = result[0] if isinstance(result := layer(x), tuple) else result
        return model.lm_head(x)

    model = Wav2Vec2ForCTC(Wav2Vec2Config())
    nn.utils.parametrize.remove_parametrizations(
        model.wav2vec2.encoder.pos_conv_embed.conv, "weight"
    )
    return Wrapped(model, call)


def levit() -> nn.Module:
    """LeViT-128."""
    from transformers import LevitConfig, LevitForImageClassification

    model = LevitForImageClassification(LevitConfig(num_labels=1000))
    for name, parameter in model.named_parameters():
        if name.endswith("attention_biases"):
            nn.init.normal_(parameter, std=0.5)
    return Wrapped(model, lambda model, x: model(x).logits)


def deit_s() -> nn.Module:
    from torchvision.models import VisionTransformer

    return VisionTransformer(224, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)


def ssdlite() -> nn.Module:
    """Up to the raw boxes and scores, as phones run it."""
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    def call(model: nn.Module, x: Tensor) -> Tensor:
        return torch.cat(list(model.head(list(model.backbone(x).values())).values()), -1)

    return Wrapped(ssdlite320_mobilenet_v3_large(weights_backbone=None), call)


def deeplabv3() -> nn.Module:
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

    model = deeplabv3_mobilenet_v3_large(weights_backbone=None)
    return Wrapped(model, lambda model, x: model(x)["out"])


def _conv_norm(inputs: int, outputs: int, side: int, stride: int = 1, relu: bool = False):
    groups = inputs if inputs == outputs and side > 1 else 1
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU()] * relu)


class _Ghost(nn.Module):
    """Half of the channels are a cheap depthwise function of the other half."""

    def __init__(self, inputs: int, outputs: int, relu: bool) -> None:
        super().__init__()
        self.real = _conv_norm(inputs, outputs // 2, 1, relu=relu)
        self.cheap = _conv_norm(outputs // 2, outputs // 2, 3, relu=relu)

    def forward(self, x: Tensor) -> Tensor:
        real = self.real(x)
        return torch.cat([real, self.cheap(real)], 1)


class _Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


_GHOST_BLOCKS = (
    (3, 16, 16, False, 1), (3, 48, 24, False, 2), (3, 72, 24, False, 1), (5, 72, 40, True, 2),
    (5, 120, 40, True, 1), (3, 240, 80, False, 2), (3, 200, 80, False, 1), (3, 184, 80, False, 1),
    (3, 184, 80, False, 1), (3, 480, 112, True, 1), (3, 672, 112, True, 1), (5, 672, 160, True, 2),
    (5, 960, 160, False, 1), (5, 960, 160, True, 1), (5, 960, 160, False, 1),
    (5, 960, 160, True, 1),
)  # fmt: skip
"""The window, the middle and output channels, squeeze-and-excite, and the stride."""


def ghostnet() -> nn.Module:
    """GhostNet 1.0, by the table of Han et al., 2020."""
    from torchvision.ops import SqueezeExcitation

    layers, inputs = [_conv_norm(3, 16, 3, 2, relu=True)], 16
    for side, middle, outputs, excites, stride in _GHOST_BLOCKS:
        branch, shortcut = [_Ghost(inputs, middle, True)], []
        if stride > 1:
            branch.append(_conv_norm(middle, middle, side, stride))
        if excites:
            squeezed = (middle + 8) // 16 * 4
            branch.append(SqueezeExcitation(middle, squeezed, scale_activation=nn.Hardsigmoid))
        if stride > 1 or inputs != outputs:
            shortcut = [_conv_norm(inputs, inputs, side, stride), _conv_norm(inputs, outputs, 1)]
        layers.append(_Residual([*branch, _Ghost(middle, outputs, False)], shortcut))
        inputs = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(960, 1280, 1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, _conv_norm(160, 960, 1, relu=True), *head, nn.Linear(1280, 1000))


class _PixelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels, 1e-6)
        self.projections = nn.ModuleList(nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        *inner, out = self.projections
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(*(p(tokens)[:, None] for p in inner))
        return x + out(mixed[:, 0]).transpose(1, 2).reshape(x.shape)


def _normed_conv(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, inputs, 1e-6), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]


def decoder() -> nn.Module:
    """The decoder of latent diffusion's autoencoder, at half its width."""

    def block(inputs: int, outputs: int) -> nn.Module:
        branch = _normed_conv(inputs, outputs) + _normed_conv(outputs, outputs)
        return _Residual(branch, [nn.Conv2d(inputs, outputs, 1)] * (inputs != outputs))

    layers = [nn.Conv2d(4, 256, 3, padding=1), block(256, 256), _PixelAttention(256)]
    layers.append(block(256, 256))
    for level, (inputs, width) in enumerate([(256, 256), (256, 256), (256, 128), (128, 64)]):
        layers += [block(inputs, width), block(width, width), block(width, width)]
        if level < 3:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
    return nn.Sequential(*layers, *_normed_conv(64, 3))


ARCHITECTURES = {
    build.__name__: build
    for build in (minilm, wav2vec2, levit, deit_s, ssdlite, deeplabv3, ghostnet, decoder)
}
