"""What an engineer would do to a PyTorch network before timing it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from benchmarks.networks import BATCH_NORMS


def fold_batch_norms(network: nn.Module, inputs: list[Tensor]) -> None:
    """Each that reads the result of a convolution or a dense layer beside it."""
    places = {m: (p, name) for p in network.modules() for name, m in p.named_children()}
    results: dict[int, tuple[nn.Module, Tensor]] = {}
    pairs = []

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
        if not isinstance(layer, BATCH_NORMS):
            results[result.data_ptr()] = layer, result
        elif (found := results.get(arguments[0].data_ptr())) and places[found[0]][0] is places[
            layer
        ][0]:
            pairs.append((found[0], layer))

    kinds = (nn.Conv2d, nn.Linear, *BATCH_NORMS)
    hooks = [layer.register_forward_hook(note) for layer in places if isinstance(layer, kinds)]
    network(*inputs)
    for hook in hooks:
        hook.remove()
    for layer, norm in pairs:
        fuse = fuse_conv_bn_eval if isinstance(layer, nn.Conv2d) else fuse_linear_bn_eval
        setattr(*places[layer], fuse(layer, norm))
        setattr(*places[norm], nn.Identity())


@dataclass
class _Scores:
    """A product of queries and keys that is not computed, with what has been done to it."""

    query: Tensor
    key: Tensor
    bias: Callable[[], Tensor]
    owner: "FusedAttention"
    scale: float = 1

    def __mul__(self, factor: float) -> "_Scores":
        return replace(self, scale=self.scale * factor, bias=lambda: self.bias() * factor)

    def __add__(self, term: Tensor) -> "_Scores":
        return replace(self, bias=lambda: self.bias() + term)

    def view(self, *shape: int) -> "_Scores":
        return replace(self, bias=lambda: self.bias().view(shape))

    def softmax(self, dim: int) -> "_Scores":
        return self

    def matmul(self, value: Tensor) -> Tensor:
        operands = (x.flatten(0, -4) for x in (self.query, self.key, value))
        bias = self.owner.next_bias(self.bias)
        mixed = nn.functional.scaled_dot_product_attention(*operands, bias, scale=self.scale)
        return mixed.unflatten(0, self.query.shape[:-3])

    __matmul__ = matmul

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        """The softmax, a dropout that is off, or the einsum with the values."""
        return arguments[1].matmul(arguments[2]) if function is torch.einsum else arguments[0]


class FusedAttention(torch.overrides.TorchFunctionMode):
    """Turns attention that a network spells out into PyTorch's own. Biases are computed once."""

    def __init__(self) -> None:
        super().__init__()
        self.biases: list[Tensor] = []
        self._layer = 0

    def __enter__(self) -> "FusedAttention":
        self._layer = 0
        return super().__enter__()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        is_product = getattr(function, "__name__", "") in ("matmul", "__matmul__", "einsum")
        if not is_product or _Scores in types:
            return function(*arguments, **keywords or {})
        query, key = arguments[-2:]
        key = key if function is torch.einsum else key.transpose(-1, -2)
        return _Scores(query, key, lambda: query.new_zeros(*query.shape[:-1], key.shape[-2]), self)

    def next_bias(self, compute: Callable[[], Tensor]) -> Tensor:
        if self._layer == len(self.biases):
            bias = compute().flatten(0, -4)
            # Rows of any other pitch would be copied in every run.
            padded = nn.functional.pad(bias, (0, -bias.shape[-1] % 16))
            self.biases.append(padded[..., : bias.shape[-1]])
        self._layer += 1
        return self.biases[self._layer - 1]
