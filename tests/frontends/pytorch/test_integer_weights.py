"""A weight that a module spells as integers times scales stays that."""

import pytest

from tests.support.large_models import weights_of
from tests.support.pytorch import check, functional, nn, torch

OUTPUTS, DEPTH, GROUP = 19, 96, 32


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        groups = (OUTPUTS, DEPTH // GROUP, 1)
        self.codes = nn.Buffer(torch.randint(-128, 128, (OUTPUTS, DEPTH), dtype=torch.int8))
        self.pairs = nn.Buffer(torch.randint(0, 256, (OUTPUTS, DEPTH // 2), dtype=torch.uint8))
        self.scales = nn.Buffer(torch.rand(OUTPUTS, 1) / 100 + 0.001)
        self.group_scales = nn.Buffer(torch.rand(groups) / 10)
        self.group_zeros = nn.Buffer(torch.randint(5, 11, groups, dtype=torch.int8))
        self.trained = nn.Buffer(torch.randn(OUTPUTS, DEPTH))
        self.bias = nn.Buffer(torch.randn(OUTPUTS))

    def by_row(self, x):
        return functional.linear(x, self.codes.float() * self.scales, self.bias)

    def scaled_afterwards(self, x):
        return functional.linear(x, self.codes.to(x.dtype)) * self.scales[:, 0] + self.bias

    def in_groups(self, x):
        codes = torch.stack([self.pairs & 15, self.pairs >> 4], -1).view(OUTPUTS, -1, GROUP)
        steps = (codes.int() - self.group_zeros.int()).float()
        return functional.linear(x, (steps * self.group_scales).flatten(1), self.bias)

    def as_a_filter(self, x):
        weight = (self.codes.float().view(OUTPUTS, 24, 4) - 1.5) * self.scales[..., None]
        return functional.conv1d(x.view(1, 24, -1), weight, self.bias)

    def as_a_table(self, x):
        table = (self.codes.float() - self.group_zeros[:, 0].float()) * self.scales
        return functional.embedding(x[:, :OUTPUTS].argmax(1), table)

    def faked(self, x):
        zeros = self.group_zeros[:, 0, 0].int()
        weight = torch.fake_quantize_per_channel_affine(
            self.trained, self.scales[:, 0] * 30, zeros, 0, 0, 15
        )
        return functional.linear(x, weight, self.bias)


@pytest.mark.parametrize(
    ("spelling", "bits"),
    [
        ("by_row", 8),
        ("in_groups", 4),
        ("faked", 4),
        *(
            pytest.param(name, 8, marks=pytest.mark.slow)
            for name in ("scaled_afterwards", "as_a_filter", "as_a_table")
        ),
    ],
)
def test_weights_stay_packed(spelling, bits):
    model = Quantised().eval()
    model.forward = getattr(model, spelling)
    stored = weights_of(check(model, torch.randn(3, DEPTH)))
    assert "uint32" in {tensor.storage for tensor in stored}
    assert sum(tensor.nbytes for tensor in stored) < OUTPUTS * DEPTH * (bits / 8 + 0.4)
