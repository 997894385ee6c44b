"""1-bit Adam and 1-bit LAMB for one tensor and any number of workers, in plain float64 NumPy.

Unlike the product, it keeps everything in the gradient's own units, as the papers do.
"""

import numpy as np

BLOCK = 512


def sign_compress(values):
    blocks = np.split(values, range(BLOCK, len(values), BLOCK))
    return np.concatenate([np.where(each < 0, -1, 1) * np.abs(each).mean() for each in blocks])


class Adam:
    def __init__(self, weights, workers, warmup_steps, betas=(0.9, 0.999), eps=1e-8, **options):
        self.x = np.array(weights, dtype=np.float64).ravel()
        self.m, self.v, self.server_error = np.zeros((3, len(self.x)))
        self.worker_errors = np.zeros((workers, len(self.x)))
        self.t, self.warmup_steps, (self.beta1, self.beta2), self.eps = 0, warmup_steps, betas, eps
        self.decay = options.get("weight_decay", 0)
        self.is_decoupled = options.get("decoupled_weight_decay", False)

    def step(self, gradients, lr):
        gradients = np.array(gradients, dtype=np.float64).reshape(self.worker_errors.shape)
        if not self.is_decoupled:
            gradients += self.decay * self.x
        self.t += 1
        previous = self.m
        if self.t <= self.warmup_steps:
            self.m = self.beta1 * self.m + (1 - self.beta1) * gradients.mean(0)
            self.v = self.beta2 * self.v + (1 - self.beta2) * gradients.mean(0) ** 2
            self.root = np.sqrt(self.v / (1 - self.beta2**self.t)) + self.eps
        else:
            self.m = self.compressed_mean(self.beta1 * self.m + (1 - self.beta1) * gradients)
        update = self.m / (1 - self.beta1**self.t) / self.root
        if self.is_decoupled:
            update += self.decay * self.x
        self.x = self.x - lr * self.coefficient(update, previous) * update

    def coefficient(self, update, previous):
        return 1

    def compress(self, values):
        return sign_compress(values / self.root) * self.root

    def compressed_mean(self, momenta):
        bound = max(1, (1 - self.beta1) / np.sqrt(1 - self.beta2)) * self.root
        wanted = np.clip(momenta, -bound, bound) + self.worker_errors
        sent = np.array([self.compress(each) for each in wanted])
        self.worker_errors = wanted - sent
        wanted = sent.mean(0) + self.server_error
        result = self.compress(wanted)
        self.server_error = wanted - result
        return result


class Lamb(Adam):
    def __init__(self, *arguments, ratio_bounds=(0.5, 4), trust_bounds=(0.01, 10), **options):
        super().__init__(*arguments, decoupled_weight_decay=True, **options)
        self.ratio_bounds, self.trust_bounds = ratio_bounds, trust_bounds
        self.average, self.ratio = 0, 1

    def coefficient(self, update, previous):
        if self.t <= self.warmup_steps:
            trust = np.clip(np.linalg.norm(self.x) / np.linalg.norm(update), *self.trust_bounds)
            self.average = 0.9 * self.average + 0.1 * trust
            self.fresh = self.root**2
            return trust
        gradient = (self.m - self.beta1 * previous) / (1 - self.beta1)
        self.fresh = self.beta2 * self.fresh + (1 - self.beta2) * gradient**2
        ratio = (self.root**2 / self.fresh)[self.m != 0].max()
        ratio = np.clip(ratio, 0.9 * self.ratio, 1.1 * self.ratio)
        self.ratio = np.clip(ratio, *self.ratio_bounds)
        return self.ratio * self.average / (1 - 0.9**self.warmup_steps)
