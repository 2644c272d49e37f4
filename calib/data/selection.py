"""Which samples of the data a stream takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from calib.data.sample import Sample


@dataclass(frozen=True)
class Selection:
    """Picks `limit` of `total` samples, evenly spread, then a `window` of those, then one `shard` of it.

    Shards take turns by whole passes, so that they run exactly the batches that a single run would.
    """

    total: int | None
    limit: int | None
    window: slice
    shard: tuple[int, int]
    pass_size: int

    @property
    def count(self) -> int | None:
        if self.total is None:
            return None
        picked, size = range(min(self.total, self.limit or self.total)), self.pass_size
        rounds, rest = divmod(len(picked[self.window]), size * self.shard[1])
        return rounds * size + min(max(rest - self.shard[0] * size, 0), size)

    def of(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """The selected samples, each with its `index` and `position`."""
        numbered: Iterator[tuple[int, Sample]] = enumerate(samples)
        if self.limit and self.total and self.limit < self.total:
            wanted = {(2 * pick + 1) * self.total // (2 * self.limit) for pick in range(self.limit)}
            numbered = (entry for entry in numbered if entry[0] in wanted)
        windowed = islice(islice(numbered, self.limit), self.window.start, self.window.stop)
        for index, (position, sample) in enumerate(windowed):
            if index // self.pass_size % self.shard[1] == self.shard[0]:
                yield Sample(sample.name, sample.load, sample.label, index, position, sample.digest)
