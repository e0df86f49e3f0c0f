"""A new corrector requires one class and one registry entry."""

from dataclasses import dataclass

import pytest

import nerp
from nerp.correctors import CORRECTORS
from nerp.correctors.base import Corrector, Decision


@dataclass
class Centred(Corrector):
    """Subtracts a fraction of each class's mean logit."""

    evidence = ("pool",)
    share: float = 1.0

    def fit(self, data):
        self.prior = data.head.mean_logits(data.features)
        return self

    def predict(self, output):
        return Decision.argmax(output.logits - self.share * self.prior)


@pytest.fixture(autouse=True)
def register_centred_corrector(monkeypatch):
    monkeypatch.setitem(CORRECTORS, "centred", f"{__name__}:Centred")


def get_flipped_labels(result):
    return dict(result.rows("path, label", "flips", "corrector = 'centred' AND scope = 'all'"))


def test_registered_corrector_works_in_run_fit_and_predict(run, fit, animals, tmp_path):
    result = run(animals)
    assert ("centred", "pool") in [(row["corrector"], row["evidence"]) for row in result.report.rows]

    (tmp_path / "pool").mkdir()
    for name in ("dog", "eel", "fox"):
        (animals / "train" / name).rename(tmp_path / "pool" / name)
    (tmp_path / "classes.txt").write_text("ant\nbee\ncat\ndog\neel\nfox")
    fitted = fit(train=animals / "train", classes="classes.txt", pool="pool", corrector="centred")
    assert fitted.notes[1].startswith("Fitted the centred corrector on ")

    predictions = nerp.Classifier.load("model", precision="fp32").predict(animals / "test")
    assert (
        {row.path: row.label for row in predictions if row.label != row.original_label}
        == get_flipped_labels(result)
        != {}
    )


@pytest.mark.slow
def test_corrector_parameters_enter_cache_key_and_model_directory(run, fit, animals, monkeypatch):
    assert get_flipped_labels(run(animals))
    with monkeypatch.context() as patch:
        patch.setattr(Centred.__init__, "__defaults__", (0.0,))
        assert not get_flipped_labels(run(animals))
        fit(train=animals, pool=animals / "test", corrector="centred")
    assert nerp.Classifier.load("model").saved.corrector.share == 0
