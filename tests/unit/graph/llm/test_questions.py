from nerp.graph.llm import questions


def test_exact_name_takes_precedence_and_ambiguous_name_is_dropped():
    question = questions.Question("ant", ("Bee", "bee", "sea lion"), "photos", 3)
    answer = question.parse_reply('{"confusable": ["BEE", "bee", "Sea_Lion", "ANT"]}')
    assert (answer.named, answer.dropped_unknown, answer.dropped_self) == (("bee", "sea lion"), 1, 1)
