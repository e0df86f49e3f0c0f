from collections import Counter

from nerp.data.classes.class_list import read_class_names
from support import llm
from support.system import query_rows


def test_added_imagenet_class_invalidates_at_most_100_answers(shared_directory, refresh, mock_llm_server, workspace):
    classes = read_class_names(shared_directory / "data/splits/imagenet_classnames.txt")
    options = {"llm_url": mock_llm_server.url, "llm_model": llm.MODEL, "backbone": None}
    refresh(classes, **options)
    candidate_counts = Counter(name for request in mock_llm_server.requests for name in llm.get_candidates(request))
    assert max(candidate_counts.values()) < 100  # so the bound applies to any added class
    assert len(set(mock_llm_server.pop_subjects())) == 1000
    connected_classes = {name for (name,) in query_rows(workspace.root, "SELECT class_a FROM graph_edges")}
    assert {"missile", "missile (2)", "sunglasses", "sunglasses (2)"} <= connected_classes
    for added_class in ("quokka", "animal"):
        refresh([*classes, added_class], **options)
        assert 0 < len(mock_llm_server.pop_subjects()) <= 100
