"""How often the default gate passes equal, slightly worse and better models, by simulation.

    python benchmarks/serving_gate.py

Each image has three questions. The two models disagree on a tenth of them, and half of the time
an image's questions all go the same way. The peer passes whichever model has the higher score.
"""

import numpy as np
from results import record

from vlops.release.intervals import resample
from vlops.release.settings import Gate

TRIALS, QUESTIONS, DISAGREEMENT = 400, 3, 0.1
GAINS = (-0.05, -0.03, -0.01, 0, 0.02)


def simulate(images, gain, random):
    """The share of trials that the gate passes, and that comparing two numbers does."""
    gate, passes = Gate(), []
    chances = [(DISAGREEMENT + gain) / 2, (DISAGREEMENT - gain) / 2, 1 - DISAGREEMENT]
    for _ in range(TRIALS):
        changes = random.choice([1.0, -1.0, 0.0], (images, QUESTIONS), p=chances)
        changes = np.where(random.random((images, 1)) < 0.5, changes[:, :1], changes)
        rows = np.arange(images).repeat(QUESTIONS)
        interval = resample(changes.ravel(), rows, gate.confidence, worst=-1)
        passes.append([interval.judge(-gate.margin, gate.min_images) == "pass", interval.mean >= 0])
    return np.mean(passes, axis=0).tolist()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    for images in (100, 300, 1000):
        shares = {gain: simulate(images, gain, random) for gain in GAINS}
        print(images, "images:", shares)
    for gain, name, target in ((-0.03, "3 points worse", "about 5%"), (0, "equal", "most")):
        ours, peer = (100 * share for share in shares[gain])
        record(
            f"gate passes, {name}, {images} images",
            **{"ours": ours, "peer": peer, "unit": "%", "ratio": None},
            target=target,
            command="python benchmarks/serving_gate.py",
        )
