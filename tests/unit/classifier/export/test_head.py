"""Compare each exported corrector with its NumPy implementation, on synthetic features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from nerp import PoolHead
from nerp.backbones.onnx.conversion import OPSET
from nerp.backbones.onnx.engine import import_onnx_runtime
from nerp.classifier.export.head import OUTPUTS, append_head
from nerp.classifier.export.tracing import TracedArray
from nerp.classifier.ood_detection import UnknownDetector
from nerp.classifier.serialization import SavedModel
from nerp.correctors.blend import Blend
from nerp.correctors.identity import Uncorrected
from nerp.correctors.nerp.corrector import Nerp
from nerp.correctors.pool.corrector import Pool
from nerp.correctors.pool.legacy_corrections import Format1Correction, Format2Correction
from nerp.correctors.pool.samples import Samples
from nerp.correctors.pool.settings import load_settings
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import UNLABELLED, normalize_rows

CLASS_COUNT, WIDTH, IMAGE_COUNT = 7, 12, 400
random = np.random.default_rng(0)


def sample_normal(*shape):
    return random.standard_normal(shape, np.float32)


MEANS, TRUE_LABELS = sample_normal(CLASS_COUNT, WIDTH), np.arange(IMAGE_COUNT) % CLASS_COUNT
# Two tuned features per image, as in MMRL, and a frozen one. The last 50 images are out of distribution.
IMAGES = normalize_rows(
    (np.arange(IMAGE_COUNT) < IMAGE_COUNT - 50)[:, None, None] * MEANS[TRUE_LABELS, None]
    + 0.6 * sample_normal(IMAGE_COUNT, 3, WIDTH)
)
FEATURES = Features.from_arrays(IMAGES[:, :2].reshape(IMAGE_COUNT, -1), IMAGES[:, 2], None, None, "")
TUNED, ZERO_SHOT = normalize_rows(MEANS + sample_normal(2, CLASS_COUNT, WIDTH))
HEAD = LogitHead(10.0, TUNED, np.float32([0.7, 0.3]), ZERO_SHOT, changes_images=True)
TRAIN_EMBEDDINGS, LABELS = (
    HEAD.compute_embeddings(FEATURES)[:150],
    np.where(np.arange(150) < 21, TRUE_LABELS[:150], UNLABELLED),
)


def set_state(corrector, **state):
    vars(corrector).update(state)
    return corrector


def build_pool_corrector():
    head = PoolHead.fit(TRAIN_EMBEDDINGS, HEAD.prototypes, logit_scale=HEAD.scale, labels=LABELS, same_mix=True)
    return set_state(Pool(), blends=True, shrinkage=0.9, correction=head.correction)


def build_format_1_pool_corrector():
    arrays = (
        sample_normal(CLASS_COUNT),
        TRAIN_EMBEDDINGS.mean(axis=0),
        sample_normal(2 * WIDTH, 5),
        sample_normal(CLASS_COUNT, 5),
        abs(sample_normal(CLASS_COUNT)),
    )
    emphasis = np.float32([2, 0, 1, 0, 0, 3, 0])
    return set_state(Pool(), blends=False, correction=Format1Correction(*arrays, emphasis))


def build_format_2_pool_corrector():
    correction = Format2Correction(
        logit_factor=2.0,
        prompt_weight=0.9,
        offsets=sample_normal(CLASS_COUNT),
        centre=TRAIN_EMBEDDINGS.mean(axis=0),
        whitening=sample_normal(2 * WIDTH, 5),
        directions=sample_normal(CLASS_COUNT, 5),
        labelled_centre=TRAIN_EMBEDDINGS[:21].mean(axis=0),
        coefficients=sample_normal(CLASS_COUNT, 2 * WIDTH),
        absent_weight=abs(sample_normal(CLASS_COUNT)),
        exemplars=TRAIN_EMBEDDINGS,
        exemplar_classes=TRUE_LABELS[:150],
        exemplar_votes=abs(sample_normal(150)),
        usual_distance=0.2,
        usual_top=10.0,
        max_distance=4.5,
        max_top_difference=10.0,
        most=0.9,
        least=0.1,
        temperature=1.5,
    )
    return set_state(Pool(), blends=False, correction=correction)


def build_nerp(**gates):
    pairs = np.column_stack(np.triu_indices(CLASS_COUNT, k=1))[::2]
    delta = np.where(random.random(pairs.shape) < 0.2, -np.inf, 3 * random.random(pairs.shape))
    return set_state(Nerp(**gates), prior=sample_normal(CLASS_COUNT), pairs=pairs, delta=delta, tau=0.2, intercept=0.5)


CORRECTORS = {
    "none": Uncorrected(),
    "pool": build_pool_corrector(),
    "pool of format 1": build_format_1_pool_corrector(),
    "blend": set_state(Blend(), seen=3, prior=sample_normal(CLASS_COUNT)),
    "nerp": build_nerp(),
    "nerp with gates": build_nerp(min_entropy=0.8, max_confidence=0.6),
    "nerp with both": build_nerp(max_confidence=0.6, rule="and"),
    "pool of format 2": build_format_2_pool_corrector(),
}


@pytest.mark.parametrize(
    "name", [name if name in ("pool", "nerp") else pytest.param(name, marks=pytest.mark.slow) for name in CORRECTORS]
)
def test_onnx_head_matches_numpy(name):
    corrector, output = CORRECTORS[name], HEAD(FEATURES)
    saved, threshold, unknown = SavedModel(None, HEAD, corrector, {}), np.inf, np.zeros(IMAGE_COUNT, bool)
    if name == "none":
        detector = UnknownDetector.fit(Samples.from_arrays(TRAIN_EMBEDDINGS, LABELS, HEAD.prototypes), load_settings())
        detector = replace(detector, represented=np.arange(CLASS_COUNT) > 0)
        saved, threshold = replace(saved, detector=detector), detector.compute_threshold(0.1)
        unknown = detector.compute_scores(output.embeddings) > threshold
        assert 20 < unknown.sum() < 300

    inputs = {"tuned": FEATURES.tuned, "frozen": FEATURES.frozen}
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, x.shape[1]]) for name, x in inputs.items()]
    graph = helper.make_graph([], "features", values, values)
    append_head(graph, saved, threshold)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    session = import_onnx_runtime().InferenceSession(model.SerializeToString())
    expected = corrector.predict(output)
    assert (expected.labels != output.logits.argmax(axis=1)).any() == (name != "none")
    for count in (IMAGE_COUNT, 1):
        labels, probabilities, is_unknown = session.run(OUTPUTS, {name: x[:count] for name, x in inputs.items()})
        np.testing.assert_array_equal(labels, expected.labels[:count], strict=True)
        np.testing.assert_allclose(probabilities, expected.compute_probabilities()[:count], atol=1e-4)
        np.testing.assert_array_equal(is_unknown, unknown[:count], strict=True)


@pytest.mark.parametrize("function", [lambda x: x if x.max() > 0 else -x, np.asarray, np.flatnonzero, np.add.reduce])
def test_untraceable_code_raises_type_error(function):
    with pytest.raises(TypeError, match="traced"):
        function(TracedArray(torch.ones(1, 3)))
