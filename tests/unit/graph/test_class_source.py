from pathlib import Path

from nerp.graph.class_source import ClassSource


def test_class_source_round_trips_stored_names():
    stored = {"place": "/train", "classes": "/names.txt", "data_root": "/data", "fitted": True, "later": ["/more"]}
    source = ClassSource.model_validate(stored)
    assert (source.location, source.extra_inputs) == ("/train", (Path("/more"),))
    assert source.model_dump(mode="json") == stored
