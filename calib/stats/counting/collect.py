"""`collect`: the one pass over the data."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice

from calib.data.batch_stream import DataLike
from calib.data.dataset import Dataset
from calib.data.model_and_data import model_and_dataset
from calib.data.sample import Sample
from calib.errors import CalibError, notify, option, warn
from calib.files import PathLike
from calib.graph.load import ModelLike
from calib.graph.plugins import Plugins
from calib.outputs import STATISTICS, check_outputs
from calib.progress import progress_bar
from calib.runtime.choice import Workload, choose_device
from calib.runtime.device import Device
from calib.runtime.resources import Budget, return_freed_memory
from calib.stats.counting.checkpoint import Checkpoint
from calib.stats.counting.collection import Collection, Kept
from calib.stats.counting.counter import counter_on
from calib.stats.counting.derivation import derivations_for
from calib.stats.counting.job import Counter, CountingJob
from calib.stats.statistics import Statistics
from calib.text import counted, some

# Where samples are to be kept, all of a lot's are held until it has been counted.
_LOT_WHEN_KEEPING = 128


def collect(
    model: ModelLike,
    data: DataLike,
    *,
    plugins: Plugins = (),
    match_tensorrt: bool = False,
    device: str | Device = "auto",
    threads: int | None = None,
    memory: int | None = None,
    scheduler: str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60,
    resume: bool = False,
    keep: Kept | None = None,
) -> Statistics:
    """Run an ONNX model over `data` once, and keep a histogram of every float tensor.

    It does not check what it finds. `lint(table, stats=statistics)` does.

    Args:
        model: An ONNX file's path, a `ModelProto`, or a `torch.nn.Module`.
        data: A `BatchStream`, or what one takes, such as arrays, dicts of arrays or a DataLoader.
        plugins: References for plugin nodes, as functions or files of them.
        match_tensorrt: Whether to keep the histograms that TensorRT would as well, batch by batch.
        device: "auto", "cpu" or "cuda".
        threads: How many to use. The default is one for each core.
        memory: The bytes that activations may take.
        scheduler: A Dask scheduler's address, or "local".
        checkpoint: A file in which progress is kept. It is the caller's to delete.
        checkpoint_seconds: The time between checkpoints.
        resume: Whether to continue from `checkpoint`.
        keep: Receives the samples that reach the extremes, for data that cannot be read again.

    Returns:
        The `Statistics`, from which `table` makes a calibration cache by any method without another pass.

    Example:
        images = calib.BatchStream("images/", preprocess="imagenet")
        calib.collect("model.onnx", images).table("entropy").write("model.cache")
    """
    budget = device.memory if memory is None and isinstance(device, Device) else Budget(memory)
    loaded, dataset = model_and_dataset(model, data, plugins)
    if loaded.has_qdq:
        raise CalibError(
            f"{loaded.name} has Q/DQ nodes, so it is already quantized and TensorRT would ignore a table. "
            "Calibrate the float model; to read these scales, use: calib convert"
        )
    if match_tensorrt and (scheduler or dataset.shard[1] > 1):
        raise CalibError(
            f"{option('match_tensorrt')} takes the batches in order, so it cannot be used with {option('shard')} "
            f"or {option('scheduler')}. Leave out one or the other."
        )
    dataset = dataset.for_inputs(loaded.inputs)
    # A replay divides each tensor by a range of its own, so no histogram follows from another.
    derivations = derivations_for(loaded, derive=not match_tensorrt)
    job = CountingJob(
        loaded,
        derivations.measured,
        dataset.feeder,
        dataset.skip_bad,
        budget.stated and budget.total,
        dataset.stated_batch_size,
    )
    collection = Collection(derivations, dataset, replay=match_tensorrt, kept=keep)
    model_files = filter(None, (loaded.path, *loaded.weight_files))
    check_outputs([(checkpoint, STATISTICS)], inputs=chain(model_files, dataset.source.files))
    saver = Checkpoint(checkpoint, checkpoint_seconds)
    if resume and (saved := saver.load()):
        collection.restore(saved)
        saver.check_same_run(saved.provenance, collection.provenance(resumable=True))
        notify(f"Resuming after {counted(saved.samples, 'sample')}.")

    with (
        _counter(job, dataset, device, threads, scheduler, collection.platforms) as counter,
        progress_bar("Calibrating", dataset.count, done=collection.position) as advance,
        saver.catching_stop_signals(),
    ):
        while not collection.is_finished:
            lot: Iterator[Sample]
            if match_tensorrt:
                lot = islice(collection.take(), dataset.batch_size)
            else:
                fetch = next if dataset.source.count else saver.next_unless_stopped
                lot = _until_due(collection.take(fetch), saver, loaded.batch, keep is not None)
            collection.count(counter, lot, advance)
            if saver.is_due and collection.samples and (saver.stop_requested or not collection.is_finished):
                saver.save(collection.statistics(resumable=True))
                return_freed_memory()
            if saver.stop_requested:
                raise KeyboardInterrupt

    del counter
    return_freed_memory()
    statistics = collection.statistics()
    _warn_of_gaps(statistics)
    return statistics


@contextmanager
def _counter(
    job: CountingJob,
    dataset: Dataset,
    device: str | Device,
    threads: int | None,
    scheduler: str | None,
    platforms: set[str],
) -> Iterator[Counter]:
    """Adds the name of each device that takes part to `platforms`."""
    if scheduler is None:
        chosen = choose_device(device, threads, workload=Workload(job.model, dataset))
        platforms.add(chosen.name)
        with closing(counter_on(chosen, job)) as local:
            yield local
    else:
        from calib.stats.counting.cluster import cluster_counter

        if isinstance(device, Device):
            threads = threads or device.threads
            device = "cpu" if type(device) is Device else "cuda"
        with cluster_counter(job, scheduler, device, threads, platforms) as counter:
            yield counter


def _until_due(
    samples: Iterator[Sample], checkpoint: Checkpoint, batch: int | None, is_keeping: bool
) -> Iterator[Sample]:
    """Ends between forward passes, so that a resumed run makes the very same ones."""
    for taken, sample in enumerate(samples, 1):
        yield sample
        ends_a_pass = (sample.index + 1) % (batch or 1) == 0
        if ends_a_pass and (checkpoint.is_due or (is_keeping and taken >= _LOT_WHEN_KEEPING)):
            return


def _warn_of_gaps(statistics: Statistics) -> None:
    for cause in statistics.provenance.skipped:
        warn(f"Skipped a sample: {cause}")
    for reason, names in statistics.provenance.left_out.items():
        if names:
            warn(
                f"Left out {counted(len(names), 'tensor')} {reason}: {some(names)}. Those layers stay in float."
            )
