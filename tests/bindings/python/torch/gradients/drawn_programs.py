"""Draws whole training programs, as plain data, from a seed. drawn_training.py runs them.

A program is right, unless it has a `mistake`. That is then in its last step but one.
"""

import dataclasses
import random

import torch

WRAPPERS = ["distributed"] * 3 + ["stage 1", "stage 2", "stage 2", "one bit", "adasum"]
# Under these, each rank keeps its own gradients.
LOCAL = ("one bit", "adasum")
# The layers of a network. A pass runs some of them. "late" joins the optimizer during training.
LAYERS = ["embedding", "base", "shared", "wide", "left", "right", "late"]
ZEROINGS = ["optimizer", "optimizer in place", "module", "module in place", "by hand", "data"]
CLIPPINGS = ["norm", "value", "kept references", "data"]
FAILURE_POINTS = ["start", "in backward", "after a pass", "before step", "after step"]


@dataclasses.dataclass
class Step:
    """The fields are in the order in which things happen."""

    saves: bool = False
    resumes: str = ""  # On "root", which then broadcasts, or on "all".
    is_fresh: bool = False  # It resumes into new networks and optimizers.
    has_late_layer: bool = False
    frozen: tuple = ()
    reached: tuple = (0,)  # The networks that backward reaches,
    stepped: tuple = (0,)  # and those that are zeroed, clipped and stepped.
    zero_before: str = ""
    has_closure: bool = False
    discarders: tuple = ()  # These ranks first run another pass, and zero its gradients.
    passes: tuple = ()  # For each rank, the layers of each of its passes.
    overflower: int = -1
    logger: int = -1  # This rank reads its gradients after each pass.
    reduces_loss: bool = False
    synchronizes: bool = False
    clipping: str = ""
    skips_synchronize: bool = False
    droppers: tuple = ()  # These ranks leave out optimizer.step().
    zero_after: str = ""
    commits: bool = False
    failure: tuple = ()  # A point of the step, and the ranks that fail there once.


@dataclasses.dataclass
class Program:
    seed: int
    size: int
    wrapper: str
    option: str = ""  # Of the wrapper: "sum", "predivide" or "groups".
    passes_per_step: int = 1
    networks: str = "one"  # Or two, with equal names: "chained" in one loss, or a "gan".
    algorithm: str = "momentum"
    has_names: bool = True
    is_wide: bool = False  # Some parameters fill a bucket.
    is_tied: bool = False
    is_sparse: bool = False
    checkpointing: str = ""
    scheduler: str = ""  # Made "before" or "after" wrapping.
    has_scaler: bool = False
    broadcasts: bool = False  # The ranks begin with different weights.
    is_elastic: bool = False
    has_equal_batches: bool = False  # Then even Adasum and local clipping are as in one process.
    mistake: str = ""
    steps: tuple = ()


def describe(program):
    """Python that makes the program again, without the fields that have their defaults."""

    def call(value):
        fields = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
        given = (f"{f.name}={v!r}" for f, v in fields if v != f.default and f.name != "steps")
        return f"{type(value).__name__}({', '.join(given)}"

    steps = "".join(f"    {call(step)}),\n" for step in program.steps)
    return f"{call(program)}, steps=[\n{steps}])"


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, choices, otherwise=""):
        return self.choice(choices) if self.chance(probability) else otherwise

    def some(self, probability, choices):
        return tuple(each for each in choices if self.chance(probability))


def draw_program(seed, size):
    dice = Dice(f"{seed} on {size}")
    wrapper = dice.choice([each for each in WRAPPERS if each != "adasum" or size == 2])
    program = Program(
        seed,
        size,
        wrapper,
        option="" if wrapper in LOCAL else dice.maybe(0.6, ["sum", "sum", "predivide", "groups"]),
        passes_per_step=dice.choice([1, 1, 2, 3]),
        networks=dice.choice(["one", "one", "chained", "gan"]),
        algorithm="adam" if wrapper == "one bit" else dice.choice(["momentum", "adam"]),
        has_names=dice.chance(0.7),
        is_wide=dice.chance(0.3),
        is_tied=dice.chance(0.3),
        checkpointing=dice.maybe(0.4, ["reentrant", "non-reentrant"]),
        scheduler=dice.maybe(0.6, ["before", "after"]),
        has_scaler=dice.chance(0.3) and torch.__version__ >= "2.4",
        broadcasts=dice.chance(0.4),
        is_elastic=dice.chance(0.15),
        has_equal_batches=wrapper in LOCAL and dice.chance(0.5),
    )
    program.is_sparse = program.algorithm == "momentum" and dice.chance(0.4)
    if program.checkpointing and torch.__version__ < "2.1":
        program.checkpointing = "non-reentrant"
    count = dice.randint(3, 6)
    first_with_late_layer = dice.randint(1, 2 * count)
    program.steps = [
        draw_step(dice, program, index, index >= first_with_late_layer) for index in range(count)
    ]
    add_resuming(dice, program)
    # With two optimizers at stage 2, a rank may learn of an error only when another exits.
    if dice.chance(0.2) and (wrapper, program.networks) != ("stage 2", "chained"):
        add_mistake(dice, program)
    elif program.is_elastic:
        ranks = dice.choice([tuple(range(size)), (dice.randrange(size),)])
        dice.choice(program.steps).failure = dice.choice(FAILURE_POINTS), ranks
    add_needed_zeroing(dice, program)
    return program


def draw_step(dice, program, index, has_late_layer):
    ranks, wrapper = range(program.size), program.wrapper
    step = Step(
        has_late_layer=has_late_layer,
        frozen=dice.some(0.15, ["embedding", "shared", "wide", "left", "right"]),
        zero_before=dice.maybe(0.5, zeroings_of(program)),
        has_closure=not program.has_scaler and dice.chance(0.2),
        logger=dice.maybe(0.3, ranks, -1),
        reduces_loss=dice.chance(0.3),
        synchronizes=dice.chance(0.2),
        clipping=dice.maybe(0.4, clippings_of(program)),
        zero_after=dice.maybe(0.5, zeroings_of(program)),
        commits=program.is_elastic and dice.chance(0.6),
    )
    if program.networks == "chained":
        step.reached = step.stepped = 0, 1
    elif program.networks == "gan":  # The generator is network 0.
        step.reached, step.stepped = ((0, 1), (0,)) if index % 2 else ((1,), (1,))
    if dice.chance(0.1):
        step.droppers, step.has_closure = tuple(ranks), False
        if program.networks == "gan":  # Or the generator's passes would be too many for network 1.
            step.zero_after = dice.choice(zeroings_of(program))
    if step.zero_before and step.reached == step.stepped and dice.chance(0.2):
        step.discarders = tuple(ranks)
    drops = bool(step.droppers) or step.reached != step.stepped

    # A rank without a pass has nothing to drop, so it could not drop what the others do.
    are_disjoint, limit = dice.chance(0.2), program.passes_per_step
    most = 3 if are_disjoint else limit
    counts = [dice.choice([most, dice.randint(1, most)])] * program.size
    if dice.chance(0.4) and not program.has_equal_batches:
        counts = [dice.randint(int(drops), most) for _ in ranks]
        counts[dice.choice(ranks)] = dice.randint(1, most)
    draw_passes(dice, program, step, counts, are_disjoint)
    counts = list(map(len, step.passes))
    if program.has_scaler:
        step.overflower = dice.maybe(0.3, [rank for rank in ranks if counts[rank]], -1)

    # Which ranks reduce in backward decides whether the script needs synchronize().
    reduce = [count > 0 and limit == 1 if are_disjoint else count == limit for count in counts]
    are_final = all(reduce) and len(set(counts)) == 1
    if drops and any(reduce) and not are_final:
        step.synchronizes = True
    are_final |= step.reduces_loss and any(reduce) and not are_disjoint
    is_unscaled = program.has_scaler and not step.droppers
    if step.clipping in CLIPPINGS and not (are_final or is_unscaled or wrapper in LOCAL):
        step.synchronizes = True
    step.skips_synchronize = step.synchronizes and wrapper != "adasum" and dice.chance(0.5)
    return step


def draw_passes(dice, program, step, counts, are_disjoint=False):
    layers = [each for each in LAYERS if each != "wide" or program.is_wide]

    def of_one_rank(count):
        if not are_disjoint:
            return tuple(("base", *dice.some(0.7, all_but("base"))) for _ in range(count))
        # "left" and "right" may be tied, so only one of them takes part.
        trainable = all_but("right", "late", *step.frozen)
        dice.shuffle(trainable)
        return tuple(tuple(trainable[at::count]) for at in range(min(count, len(trainable))))

    def all_but(*names):
        return [each for each in layers if each not in names]

    step.passes = tuple(map(of_one_rank, counts))
    if program.has_equal_batches:
        step.passes = step.passes[:1] * program.size


def zeroings_of(program):
    return [each for each in ZEROINGS if (program.wrapper, each) != ("stage 2", "data")]


def clippings_of(program):
    methods = ["optimizer norm", "optimizer value"]
    if program.wrapper == "stage 2":
        return methods
    # PyTorch cannot clip a sparse gradient, and only the script can leave that one out.
    return CLIPPINGS + methods * (program.wrapper == "stage 1" and not program.is_sparse)


def add_resuming(dice, program):
    if dice.chance(0.4):
        first = dice.randrange(len(program.steps))
        saver = program.steps[first]
        # A checkpoint fits only an optimizer with the same groups.
        fitting = [s for s in program.steps[first:] if s.has_late_layer == saver.has_late_layer]
        resumer = dice.choice(fitting)
        saver.saves, resumer.resumes = True, dice.choice(["root", "all"])
        resumer.is_fresh = not program.is_elastic and dice.chance(0.5)


def add_mistake(dice, program):
    """Spoils the last step but one, in a way that must be reported."""
    step, last = program.steps[-2:]
    limit, culprit = program.passes_per_step, dice.randrange(program.size)
    mistakes = ["one rank drops a step"] + ["one rank drops a pass"] * (limit > 1)
    if program.wrapper not in (*LOCAL, "stage 2"):
        mistakes += ["too many passes"] + ["early clipping"] * (not program.has_scaler)
    program.mistake = dice.choice(mistakes)

    step.reached = last.reached = last.stepped = step.stepped
    step.zero_before, counts = dice.choice(zeroings_of(program)), [limit] * program.size
    for each in step, last:
        each.discarders, each.droppers, each.overflower = (), (), -1
    # New optimizers would not know of the mistake, and a new layer would cause another error.
    last.is_fresh, last.has_late_layer = False, step.has_late_layer
    draw_passes(dice, program, last, counts)
    if program.mistake == "one rank drops a step":
        step.droppers, step.has_closure = (culprit,), False
        if not step.clipping:
            counts = [dice.randint(1, limit)] * program.size
    elif program.mistake == "one rank drops a pass":
        step.discarders = (culprit,)
        # Adasum compares the ranks before it calls a closure, and the dropped pass does no harm.
        step.has_closure &= program.wrapper != "adasum"
    elif program.mistake == "too many passes":
        counts = [limit + 1] * program.size
    else:
        step.clipping = dice.choice(CLIPPINGS)
        step.synchronizes = step.skips_synchronize = step.reduces_loss = False
        counts[culprit] = dice.randrange(limit)
    draw_passes(dice, program, step, counts)


def add_needed_zeroing(dice, program):
    """Gradients may pile up over steps, but not those that were dropped or are not finite."""
    stale = set()
    for step in program.steps:
        if stale & {*step.stepped} and not step.zero_before:
            step.zero_before = dice.choice(zeroings_of(program))
        stale -= {*step.stepped}
        # Stage 2 uses its gradients up, where one process would keep them.
        if step.droppers or step.overflower >= 0 or program.wrapper == "stage 2":
            stale |= {*step.stepped}
        if step.zero_after:
            stale -= {*step.stepped}
        stale |= {*step.reached} - {*step.stepped}
