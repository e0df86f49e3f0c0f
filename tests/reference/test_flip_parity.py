import json

import numpy as np

import nerp


def test_flip_matches_authors_code(shared_directory):
    cases = json.loads((shared_directory / "reference/flip_cases.json").read_text())["cases"]
    assert len(cases) == 24
    for case in cases:
        labels = nerp.flip(
            case["logits"],
            np.add(case["text_prior"], case["image_prior"]),
            case["pairs"],
            tau=case["tau"],
            delta=case["delta"],
            min_entropy=case["entropy_threshold"] if case["entropy_gate"] else None,
            max_confidence=case["probability_threshold"] if case["probability_gate"] else None,
            rule=case["rule"].lower(),
        )
        assert labels.tolist() == case["argmax"], case["name"]
