import json
import shutil
from pathlib import Path

import nerp
from support import tags


def test_moved_weights_give_same_predictions(fit, animals, tmp_path, monkeypatch):
    def predict(**location):
        return nerp.Classifier.load("model", precision="fp32", **location).predict(animals / "test")

    file = tags.register_tags(tmp_path, monkeypatch)["quick"]
    fit(train=animals / "train", backbone="tiny", pretrained="quick")
    expected = predict()
    copy = shutil.copy(file, "copy.safetensors")
    assert predict(pretrained=str(file.resolve())) == expected  # the cache's file, which has no suffix
    shutil.rmtree("hub-cache")  # as on another machine
    assert predict(pretrained=copy) == expected
    assert predict(pretrained=copy, backbone="ViT-B-32") == expected

    card = json.loads(Path("model/model.json").read_text())
    del card["weights"]["network"]  # as 0.2.0 wrote it
    Path("model/model.json").write_text(json.dumps(card))
    assert predict(pretrained=copy) == expected
