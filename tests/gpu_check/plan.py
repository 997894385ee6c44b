"""Lists the parts of the check, and the jobs that run them on a machine, most important first."""

from gpu_check.runner import Job, Part

MOST_GPUS = 8


def part(name, function, seconds, **options):
    return Part(name, f"gpu_check.{function}", seconds, **options)


# A limit is several times what its part should take, and allows for loading libraries from disk.
START = part("start", "device.join", 60)
START_TENSORFLOW = part("start", "tensorflow_ops.join", 90)
PARTS = {
    each.name: each
    for each in (
        part("conformance", "conformance.operations", 75),
        part("float16-average", "conformance.float16_average", 25),
        part("nan", "conformance.nan_in_min_and_max", 25),
        part("training", "training.plain", 50),
        part("mixed-precision", "training.mixed_precision", 30),
        part("compression", "training.compression", 25),
        part("channels-last", "training.channels_last", 45),
        part("sharded-1", "training.sharded_at_stage_1", 25),
        part("sharded-2", "training.sharded_at_stage_2", 30),
        part("ddp-on-hvd", "training.ddp_on_hvd", 30),
        part("fsdp2-on-hvd", "training.fsdp2_on_hvd", 30),
        part("sync-batch-norm", "training.sync_batch_norm", 30),
        part("compile", "training.compiled", 100),
        part("mnist", "training.mnist", 60),
        part("stream-order", "stress.stream_order", 40),
        part("allocator", "stress.allocator", 30),
        part("process-sets", "stress.held_process_set", 60),
        part("full-gpu", "stress.nearly_full_gpu", 45),
        part("kill", "failures.killed_rank", 40, is_fatal=True),
        part(
            "hung-kernel",
            "failures.hung_kernel",
            50,
            is_fatal=True,
            expects=("WARNING: One or more tensors", "on the GPU", "the job stalled for"),
        ),
        part("elastic", "failures.elastic_recovery", 90),
        part("resume", "failures.resume", 40),
        part("peak-memory", "speed.peak_memory", 50),
        part("host-time", "speed.host_time", 40),
        part("step-time", "speed.step_time", 90),
        part("tensorflow", "tensorflow_ops.check_all", 120),
    )
}

THROUGH_NCCL = "GPU tensors go through NCCL"
STAGED = "GPU tensors are staged through host memory"
NO_KERNELS = "lacks our kernels"

ASYNC = "HOROVOD_ENABLE_ASYNC_COMPLETION=1"
# Ranks that pose as hosts must not look for each other on an NVLink fabric.
NO_FABRIC = "NCCL_MNNVL_ENABLE=0", "NCCL_NVLS_ENABLE=0"
# By default, streams share 8 hardware queues, and one that waits blocks the others in its queue.
OWN_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS=32"
# Survivors need the time to abort NCCL before the launcher kills them.
GRACE = "--grace-period=20"
STALLS = "--stall-check-warning-time-seconds=3", "--stall-check-shutdown-time-seconds=12"
ELASTIC = "--min-np=2", "--host-discovery-script=echo localhost:3"
ELASTIC_ALONE = "--min-np=1", "--host-discovery-script=echo localhost:1"
RESUME = "--resume-dir={scratch}/resume"
TWO_HOSTS = "--hosts=localhost:1,127.0.0.1:1"


def list_jobs(gpus):
    """`gpus` names the visible GPUs, as CUDA_VISIBLE_DEVICES does."""

    def job(size, names, *words, label="", **fields):
        """A job on NCCL. Its ranks pose as hosts if they have to share GPUs."""
        is_apart = size > len(gpus) or TWO_HOSTS in words
        return Job(
            name=f"{size} ranks, {describe_gpus(min(size, len(gpus)))}{label}",
            size=size,
            start=START,
            parts=tuple(PARTS[each] for each in names.split()),
            launcher_words=(*words, *NO_FABRIC) if is_apart else words,
            rank_options=("--as-own-host",) if is_apart else (),
            expects=(THROUGH_NCCL,),
            forbids=(STAGED, NO_KERNELS),
        )._replace(**fields)

    size = min(max(len(gpus), 2), MOST_GPUS)
    # Both hosts have a local rank 0, so each must see only a GPU of its own.
    as_hosts = {
        "label": ", 2 hosts",
        "rank_options": ("--as-own-host", f"--gpus={','.join(gpus[:2])}"),
    }
    staged = {
        "name": "2 ranks, 1 GPU, staged",
        "launcher_words": (),
        "rank_options": (f"--gpus={gpus[0]}",),
        "expects": (STAGED,),
        "forbids": (NO_KERNELS,),
    }
    basics = "conformance training mixed-precision compression float16-average nan channels-last"
    basics += " sync-batch-norm"
    return [
        job(size, f"{basics} sharded-1 sharded-2 ddp-on-hvd fsdp2-on-hvd full-gpu"),
        job(size, "stream-order allocator training", ASYNC, label=", async"),
        job(2, "mnist conformance kill", TWO_HOSTS, GRACE, **as_hosts),
        # Memory is measured first, while Roundel has not yet kept any for later use.
        job(size, "peak-memory host-time step-time"),
        job(3, "process-sets conformance float16-average sharded-2 kill", GRACE, OWN_QUEUES),
        job(2, "conformance mnist stream-order allocator", **staged),
        job(3, "elastic", *ELASTIC, label=", elastic"),
        job(2, "hung-kernel", GRACE, *STALLS),
        job(2, "resume", RESUME, label=", resume"),
        job(2, "compile"),
        job(1, "conformance", name="1 rank", expects=()),
        job(1, "step-time", *ELASTIC_ALONE, name="1 rank"),
        job(2, "tensorflow", start=START_TENSORFLOW),
        job(size, "step-time", ASYNC, label=", async", is_optional=True),
        job(1, "step-time", *ELASTIC_ALONE, ASYNC, name="1 rank, async", is_optional=True),
    ]


def describe_gpus(count):
    return "1 GPU" if count == 1 else f"{count} GPUs"


def select(jobs, names):
    """Returns the jobs with only the named parts."""
    chosen = (
        job._replace(parts=tuple(each for each in job.parts if each.name in names)) for job in jobs
    )
    return [job for job in chosen if job.parts]
