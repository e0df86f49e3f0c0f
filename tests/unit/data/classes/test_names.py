from nerp.data.classes.names import disambiguate_names


def test_duplicate_names_get_unused_suffixes():
    assert disambiguate_names(["a", "a", "a (2)", "b", "a"]) == ("a", "a (3)", "a (2)", "b", "a (4)")
