"""What statistics say about the model and the data that they come from."""

from dataclasses import dataclass, field

# An entry of `platforms` that begins so is a plugin reference of the user's.
REFERENCE = "reference for "


@dataclass(frozen=True)
class Part:
    """One run's share of the samples.

    `identity` is a digest of the data. Of its samples, `picked` were spread evenly, unless that is None; the
    window from `start` to `stop` was cut from those; and the shard took its share. In a checkpoint, `resume_at` is
    how many of the shard's samples are behind it, skipped ones included, and `identity` covers only those.
    """

    data: str
    identity: str
    samples: int
    picked: int | None = None
    start: int = 0
    stop: int | None = None
    shard: int = 0
    shards: int = 1
    resume_at: int | None = None

    @property
    def run(self) -> tuple[str, int, int, int]:
        """What all shards of one run have in common."""
        return self.identity, self.picked or 0, self.start, self.stop or 0


@dataclass(frozen=True)
class Provenance:
    """`platforms` names what computed the activations; `left_out` maps a reason to the tensors without a line."""

    model: str
    model_sha256: str
    preprocessing: str
    parts: tuple[Part, ...]
    platforms: tuple[str, ...] = ()
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()
    left_out: dict[str, tuple[str, ...]] = field(default_factory=dict)
    replay_batch_size: int | None = None

    @property
    def samples(self) -> int:
        return sum(part.samples for part in self.parts)

    @property
    def references(self) -> list[str]:
        return [each for each in self.platforms if each.startswith(REFERENCE)]

    @property
    def devices(self) -> list[str]:
        return [each for each in self.platforms if not each.startswith(REFERENCE)]

    @property
    def data(self) -> str:
        return ", ".join(dict.fromkeys(part.data for part in self.parts))
