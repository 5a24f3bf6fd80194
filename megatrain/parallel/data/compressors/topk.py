"""The k elements of largest magnitude."""

from torch import Tensor

from megatrain.parallel.data.compressors.sparse import Sparse

_SAMPLE_STRIDE = 61  # A prime, so that the sample does not follow a column of the weight.


class TopK(Sparse):
    def choose(self, values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
        sizes, sample = values.abs(), values[::_SAMPLE_STRIDE]
        in_sample = 2 * count // _SAMPLE_STRIDE + 8
        # A CPU selects slowly. A sample gives a bar, which the largest most likely all pass.
        if values.is_cpu and 8 * in_sample < len(sample):
            bar = sample.abs().topk(in_sample, sorted=False).values.min()
            if len(passed := (sizes > bar).nonzero()[:, 0]) >= count:
                indices = passed[sizes[passed].topk(count, sorted=False).indices]
                return indices, values[indices]
        indices = sizes.topk(count, sorted=False).indices
        return indices, values[indices]
