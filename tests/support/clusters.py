"""Features that behave as CLIP's do: compact classes, and prompt features that are distant, noisy and biased."""

import numpy as np


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


class Clusters:
    def __init__(self, class_count, seed=0, width=64, bias=1.0):
        self.random = np.random.default_rng(seed)
        self.domain, self.neutral = np.eye(2, width)
        self.centres = normalize_vectors(self.random.normal(size=(class_count, width)) * (np.arange(width) > 1))
        noise = normalize_vectors(self.random.normal(size=(class_count, width)) * (np.arange(width) > 1))
        class_bias = 0.02 * bias * self.random.normal(size=(class_count, 1))
        self.prototypes = normalize_vectors(self.neutral + 0.2 * self.centres + 0.2 * noise + class_bias * self.domain)

    def sample_images(self, sizes):
        labels = np.repeat(np.arange(len(sizes)), sizes)
        return self.sample_features(labels), labels

    def sample_features(self, labels):
        noise = self.random.standard_normal((len(labels), len(self.domain)), np.float32) / len(self.domain) ** 0.5
        noise[:, :2] = 0
        return normalize_vectors(self.domain + 0.3 * self.centres[labels] + 0.45 * noise)
