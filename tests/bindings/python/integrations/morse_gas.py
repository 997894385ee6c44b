"""A small data set in DeePMD's format: atoms in a periodic box, with a Morse potential."""

import itertools

import numpy as np

SIDE = 6.0
CUTOFF = 2.9  # Under half the side, so that only the nearest image counts.
SITES = np.array(list(itertools.product([1.5, 3.5], repeat=3)))


def energy_and_forces(positions):
    offsets = positions[:, None] - positions[None]
    offsets -= SIDE * np.round(offsets / SIDE)
    distances = np.linalg.norm(offsets, axis=-1) + SIDE * np.eye(len(positions))
    decay = np.exp(-1.5 * (distances - 2.0)) * (distances < CUTOFF)
    slopes = -3.0 * (decay**2 - decay)
    return (decay**2 - 2 * decay).sum() / 2, -(offsets * (slopes / distances)[..., None]).sum(1)


def write_system(folder, frames, seed):
    positions = SITES + np.random.RandomState(seed).uniform(-0.2, 0.2, (frames, *SITES.shape))
    energies, forces = map(np.array, zip(*map(energy_and_forces, positions)))
    (folder / "set.000").mkdir(parents=True)
    (folder / "type.raw").write_text("0\n" * len(SITES))
    boxes = np.tile(SIDE * np.eye(3), (frames, 1, 1))
    for name, array in {"coord": positions, "box": boxes, "force": forces}.items():
        np.save(folder / "set.000" / name, array.reshape(frames, -1))
    np.save(folder / "set.000" / "energy", energies)


def describe_training(data, steps):
    """The contents of input.json."""
    cutoffs = {"rcut": CUTOFF, "rcut_smth": 0.5, "sel": [8]}
    return {
        "model": {
            "type_map": ["X"],
            "descriptor": {"type": "se_e2_a", **cutoffs, "neuron": [8, 16], "seed": 1},
            "fitting_net": {"neuron": [16, 16], "seed": 1},
        },
        "learning_rate": {"type": "exp", "start_lr": 0.005, "stop_lr": 0.001, "decay_steps": 5},
        "loss": {"start_pref_e": 1, "limit_pref_e": 1, "start_pref_f": 100, "limit_pref_f": 100},
        "training": {
            "training_data": {"systems": [f"{data}/training"], "batch_size": 4},
            "validation_data": {"systems": [f"{data}/held-out"], "batch_size": 20},
            "numb_steps": steps,
            "disp_freq": steps // 2,
            "save_freq": steps // 2,
            "seed": 1,
        },
    }
