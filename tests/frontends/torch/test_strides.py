"""Results have the strides that they have in eager."""

import pytest
import torch
import torch.nn.functional as F

from support.models import device_of

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("error:relax_blas leaves"),
]


def layers(x):
    ones = x.new_ones(8)
    yield F.group_norm(x, 2)
    yield F.silu(F.group_norm(x, 4, ones, ones))
    yield F.batch_norm(x.flatten(2), ones, ones)
    yield F.max_pool1d(x.flatten(2), 2)
    yield F.adaptive_avg_pool2d(x, 2)
    if not x.is_cuda or x.stride(2) > x.stride(3):  # Eager's CUDA kernel views H and W as one axis.
        yield F.channel_shuffle(x, 2)
    yield F.pixel_shuffle(x, 2)
    yield F.pad(x, (1, 1, 1, 1), "reflect")
    yield F.logsigmoid(x)
    yield 2**x
    yield x // 0.5
    # The first one's strides decide the second one's.
    yield F.group_norm(x.roll(1, 2) + 1, 2)


@pytest.mark.parametrize(
    ("order", "dynamic"), [((0, 2, 3, 1), False), ((0, 2, 3, 1), True), ((0, 1, 3, 2), False)]
)
def test_layers_of_a_permuted_image(target, order, dynamic):
    x = torch.empty_permuted((3, 8, 4, 6), order, device=device_of(target)).normal_()
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    fast = torch.compile(lambda x: list(layers(x)), backend="relax_blas", fullgraph=True)
    for number, (actual, expected) in enumerate(zip(fast(x), layers(x), strict=True)):
        assert actual.stride() == expected.stride(), number
        torch.testing.assert_close(actual, expected)
