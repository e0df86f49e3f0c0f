"""The LLM graph source, against a mock server."""

import json
import time
from collections import Counter
from pathlib import Path

import pytest

from nerp.errors import NerpError
from nerp.graph.llm import questions
from nerp.utils.files import load_json, save_json
from support import fakes, llm
from support.system import query_rows

SPECIAL_NAMES = [
    'say "hi"',
    "{braces} $subject",
    "a, b",
    "two\nlines",
    "猫",
    "قطة",
    "x'); DROP TABLE runs;--",
    "<|im_end|>",
    "a\\b",
    "</think>```{}```",
]
VALID_REPLY = '{"confusable": ["bee"]}'
HTML_RESPONSE = llm.Response("<html>\n<h1>Sign in</h1></html>", content_type="text/html")


@pytest.fixture
def build_graph(refresh, mock_llm_server):
    return lambda classes=fakes.CLASSES, **overrides: refresh(
        classes, **({"llm_url": mock_llm_server.url, "llm_model": llm.MODEL} | overrides)
    )


def query_edges(workspace, name="g"):
    return set(query_rows(workspace.root, "SELECT class_a, class_b FROM graph_edges WHERE name = ?", name))


def make_ant_responder(reply):
    """Return a `respond` function that returns `reply` for "ant", and an empty list for other classes."""
    return lambda request: reply if llm.get_subject(request) == "ant" else []


def test_request_is_deterministic_and_schema_constrained(build_graph, mock_llm_server):
    build_graph(domain="photos of animals", neighbours=2)
    request = mock_llm_server.requests[0]
    assert set(request) == {"model", "messages", "temperature", "response_format"}
    assert request["temperature"] == 0
    assert request["response_format"]["json_schema"]["schema"]["properties"]["confusable"] == {
        "type": "array",
        "items": {"type": "string", "enum": list(fakes.CLASSES)},
        "maxItems": 2,
    }
    prompts = [
        "".join(message["content"] for message in sent_request["messages"]) for sent_request in mock_llm_server.requests
    ]
    assert "photos of animals" in prompts[0]
    assert len({prompt[: -len('ant"')] for prompt in prompts}) == 1


def test_loopback_url_bypasses_proxy(build_graph, mock_llm_server, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with llm.MockLlmServer() as proxy:
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        build_graph()
    assert len(mock_llm_server.requests) == len(fakes.CLASSES)
    assert not proxy.received_keys


def test_answers_are_validated_and_stored_with_ranks(build_graph, mock_llm_server, workspace):
    mock_llm_server.respond = make_ant_responder(["cat", "ant", "yak", "cat", "bee"])
    build_graph()
    assert query_edges(workspace) == {("ant", "cat"), ("cat", "ant"), ("ant", "bee"), ("bee", "ant")}
    assert query_rows(workspace.root, "SELECT class_name, named, rank FROM graph_mentions") == [
        ("ant", "cat", 1),
        ("ant", "bee", 2),
    ]
    sql = "SELECT raw, dropped_unknown, dropped_repeated, dropped_self FROM graph_answers WHERE class_name = 'ant'"
    assert query_rows(workspace.root, sql) == [('{"confusable": ["cat", "ant", "yak", "cat", "bee"]}', 1, 1, 1)]
    assert query_rows(workspace.root, "SELECT source, model, len(prompt_hash) FROM graph_versions") == [
        ("llm", llm.MODEL, 32)
    ]


def test_special_characters_are_escaped_in_prompt_schema_and_sql(build_graph, mock_llm_server, workspace):
    build_graph(SPECIAL_NAMES)
    assert all(llm.get_candidates(request) == sorted(SPECIAL_NAMES) for request in mock_llm_server.requests)
    assert "<|" not in json.dumps([request["messages"] for request in mock_llm_server.requests])
    assert mock_llm_server.pop_subjects() == sorted(SPECIAL_NAMES)
    assert {name for name, _ in query_edges(workspace)} == set(SPECIAL_NAMES)


@pytest.mark.parametrize("fault", [429, 500, 503, '{"confusable": ["be', ["yak"], HTML_RESPONSE, "timeout"])
@pytest.mark.slow
def test_transient_faults_are_retried(build_graph, mock_llm_server, fault):
    attempt_counts = Counter()

    def respond(request):
        attempt_counts[llm.get_subject(request)] += 1
        if llm.get_subject(request) != "ant" or attempt_counts["ant"] > 2:
            return llm.make_default_answer(request)
        return time.sleep(3) if fault == "timeout" else fault

    mock_llm_server.respond = respond
    assert all(len(answer.named) == 2 for answer in build_graph(llm_timeout=1.5).graph.answers)
    assert attempt_counts["ant"] == 3


@pytest.mark.parametrize(("fault", "message"), [(500, "failed a request"), ("{", "malformed JSON for 'fox'")])
def test_persistent_fault_publishes_nothing_and_build_resumes(build_graph, mock_llm_server, workspace, fault, message):
    mock_llm_server.respond = lambda request: (
        fault if llm.get_subject(request) == "fox" else llm.make_default_answer(request)
    )
    with pytest.raises(NerpError, match=message):
        build_graph(llm_retries=1, llm_concurrency=1)
    assert not list(workspace.records.rglob("*.parquet"))
    mock_llm_server.pop_subjects()
    mock_llm_server.respond = llm.make_default_answer
    assert len(build_graph().graph.answers) == 6
    assert mock_llm_server.pop_subjects() == ["fox"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (llm.Response('{"choices": [{"mess'), r'invalid chat completion.*"choices": \[\{"mess.*--llm-url'),
        (llm.Response('{"choices": [{"mess', missing_bytes=50), "closed the connection"),
        (HTML_RESPONSE, "invalid chat completion.*<html> <h1>Sign in"),
        (llm.Response('{"choices": []}'), "invalid chat completion"),
        (llm.Response('{"choices": [{"message": null}]}'), 'an empty reply.*"message": null'),
        ("Bees, I think.", "malformed JSON for 'ant': 'Bees, I think.'.*--llm-model"),
        (f"<think>Perhaps ```{VALID_REPLY}```, or", "malformed JSON"),
        (["yak"], "only unknown class names.*yak.*--llm-model"),
        (["ant", "yak"], "only unknown class names"),
        (
            llm.Response(llm.make_completion("", "length", reasoning="Hmm")),
            "reached the token limit.*Hmm.*--llm-max-tokens",
        ),
        (llm.Response(llm.make_completion(f"Perhaps ```{VALID_REPLY}```, or", "length")), "reached the token limit"),
    ],
)
def test_invalid_reply_is_reported_and_not_stored(build_graph, mock_llm_server, workspace, reply, message):
    mock_llm_server.respond = make_ant_responder(reply)
    with pytest.raises(NerpError, match=message):
        build_graph(llm_retries=0, llm_concurrency=1)
    assert not list(workspace.cache.glob("answers/*/*"))
    assert not list(workspace.records.rglob("*.parquet"))


@pytest.mark.parametrize("status", [200, 500])
def test_slow_reply_times_out(build_graph, mock_llm_server, status):
    slow_response = llm.Response(llm.make_completion(VALID_REPLY), status, byte_delay=0.1)  # takes 13 seconds
    mock_llm_server.respond = make_ant_responder(slow_response)
    with pytest.raises(NerpError, match="timed out after 1 seconds; see --llm-timeout"):
        build_graph(llm_timeout=1, llm_retries=0)


@pytest.mark.parametrize(
    "reply",
    [
        f"```json\n{VALID_REPLY}\n```",
        f"Here it is:\n```\n{VALID_REPLY}\n```\nAnything else?",
        f'<think>Not {{"confusable": ["cat"]}}.</think>\n\n{VALID_REPLY}',
        f'Not ```{{"confusable": ["cat"]}}```.</think>```json\n{VALID_REPLY}\n```',
        ["Bee", " BEE", "Ant"],
    ],
)
def test_reply_parser_accepts_fences_reasoning_and_case_variants(build_graph, mock_llm_server, reply):
    mock_llm_server.respond = make_ant_responder(reply)
    assert build_graph().graph.edges == [("ant", "bee")]


def test_empty_answers_are_cached(build_graph, mock_llm_server):
    mock_llm_server.respond = make_ant_responder([])
    assert build_graph().graph.edges == build_graph().graph.edges == []
    assert mock_llm_server.pop_subjects() == list(fakes.CLASSES)


def test_release_0_2_cache_is_reused_except_invalid_answers(build_graph, mock_llm_server, workspace):
    keys = "42de0c0f4b14a8968dbf40d83f8a26ce", "f8625487501cf7e168e265c7cd02f60a"
    ant_path, bee_path = (workspace.cache / "answers" / key[:2] / f"{key}.json" for key in keys)
    save_json(ant_path, VALID_REPLY)
    save_json(bee_path, '{"confusable": ["yak"]}')
    mock_llm_server.model = "stand-in"  # the model name in these cache keys
    build_graph(["ant", "bee"], llm_model=mock_llm_server.model)
    assert mock_llm_server.pop_subjects() == ["bee"]
    assert load_json(bee_path) == '{"confusable": ["ant"]}'


def test_model_check_accepts_ollama_implicit_tag(build_graph, mock_llm_server):
    mock_llm_server.model = "qwen3:latest"
    assert build_graph(llm_model="qwen3").graph.model == "qwen3"
    mock_llm_server.model = "qwen3:8b"
    with pytest.raises(NerpError, match=r"does not serve qwen3 \(available: 'qwen3:8b'\)"):
        build_graph(llm_model="qwen3", neighbours=1)


def test_token_limit_is_sent_only_if_configured(build_graph, mock_llm_server):
    truncated_response = llm.Response(llm.make_completion(None, "length", reasoning="Hmm"))
    mock_llm_server.respond = lambda request: (
        truncated_response if request.get("max_completion_tokens", 9999) < 5000 else []
    )
    with pytest.raises(NerpError, match="raise --llm-max-tokens"):
        build_graph(llm_max_tokens=100, llm_concurrency=1)
    assert mock_llm_server.pop_subjects() == ["ant"]
    assert len(build_graph().graph.answers) == 6

    mock_llm_server.respond = lambda request: llm.make_error_response(
        400, "max_completion_tokens is over the context length"
    )
    with pytest.raises(NerpError, match=r"over the context length.*see --llm-max-tokens"):
        build_graph(llm_max_tokens=10**6, neighbours=1)


def test_rejected_temperature_is_omitted(build_graph, mock_llm_server, caplog):
    error_response = llm.make_error_response(
        400, "Unsupported value: 'temperature' does not support 0 with this model."
    )
    mock_llm_server.respond = lambda request: (
        error_response if "temperature" in request else llm.make_default_answer(request)
    )
    assert len(build_graph(llm_retries=0, llm_concurrency=1).graph.answers) == 6
    assert ["temperature" in request for request in mock_llm_server.requests] == [True] + [False] * 6
    assert caplog.text.count("rejects temperature 0") == 1


@pytest.fixture
def three_graphs(build_graph, mock_llm_server):
    """Build three graphs and change their class files, so that a refresh queries the new classes in order."""
    for name, classes in {"a": ["ant", "bee", "cat"], "b": ["dog", "eel"], "c": ["ant", "bee", "cat"]}.items():
        build_graph(["yak", "zebra"], name=name)
        Path(f"{name}.json").write_text(json.dumps(classes))
    mock_llm_server.pop_subjects()


@pytest.mark.parametrize(
    "fault", [400, 500, "{", llm.Response("{", missing_bytes=9), llm.make_error_response(400, "temperature: 0")]
)
@pytest.mark.usefixtures("three_graphs")
def test_failed_question_affects_only_dependent_graphs(refresh, mock_llm_server, workspace, fault):
    mock_llm_server.respond = lambda request: (
        fault if llm.get_subject(request) == "ant" else llm.make_default_answer(request)
    )
    with pytest.raises(NerpError, match=r"^'a', 'c': .*$"):
        refresh(llm_retries=0, llm_concurrency=1)
    assert mock_llm_server.requests[-1]["temperature"] == 0
    assert set(mock_llm_server.pop_subjects()) == {"ant", "dog", "eel"}
    assert query_edges(workspace, "b") == {("dog", "eel"), ("eel", "dog")}
    assert query_edges(workspace, "a") == query_edges(workspace, "c") == {("yak", "zebra"), ("zebra", "yak")}


@pytest.mark.parametrize(
    ("fault", "message"), [(401, "requires a key"), (404, "HTTP 404"), ("stopped", "Cannot reach")]
)
@pytest.mark.usefixtures("three_graphs")
def test_server_failure_stops_all_graphs(refresh, mock_llm_server, fault, message):
    def respond(request):
        if fault != "stopped":
            return fault
        mock_llm_server.stop()
        return llm.Response("", missing_bytes=9)

    mock_llm_server.respond = respond
    with pytest.raises(NerpError, match=message) as failure:
        refresh(llm_retries=0, llm_concurrency=1)
    assert "Graph" not in str(failure.value)
    assert mock_llm_server.pop_subjects() == ["ant"]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (HTML_RESPONSE, "is not an OpenAI-compatible server.*Sign in"),
        (llm.Response('{"object": "list", "data": null}'), "available: none"),
        (llm.Response('{"object": "list", "data": []}' + " " * 100, byte_delay=0.1), "--llm-timeout"),
    ],
)
def test_invalid_model_list_is_reported(build_graph, mock_llm_server, models, message):
    mock_llm_server.model_list = models
    with pytest.raises(NerpError, match=message):
        build_graph(llm_timeout=1)


def test_error_messages_redact_api_key(build_graph, mock_llm_server, monkeypatch):
    key = 's3cret/"key'
    monkeypatch.setenv("NERP_LLM_API_KEY", key)
    escaped = llm.Response(json.dumps(key).replace("/", r"\/"))
    for reply in (key, [key], escaped, "x" * 194 + key + "x" * 999, llm.Response(llm.make_completion(key, "length"))):
        mock_llm_server.respond = make_ant_responder(reply)
        with pytest.raises(NerpError, match=r"\*\*\*") as failure:
            build_graph(llm_retries=0)
        assert "s3cret" not in str(failure.value)
    mock_llm_server.model = key
    with pytest.raises(NerpError, match=r"available: '\*\*\*'"):
        build_graph()
    monkeypatch.setenv("NERP_LLM_API_KEY", "s3cret\nkéy")
    with pytest.raises(NerpError, match=r"^NERP_LLM_API_KEY has a character that is not printable ASCII\.$"):
        build_graph()


def test_unknown_model_missing_key_and_stopped_server_are_reported(build_graph, mock_llm_server):
    with pytest.raises(NerpError, match=r"does not serve other \(available: 'mock-model'\)"):
        build_graph(llm_model="other")
    mock_llm_server.key = "expected-key"
    with pytest.raises(NerpError, match="requires a key"):
        build_graph()
    assert mock_llm_server.pop_subjects() == []
    mock_llm_server.stop()
    with pytest.raises(NerpError, match="Cannot reach"):
        build_graph()


@pytest.mark.slow
def test_api_keys_are_never_stored_or_logged(run, animals, mock_llm_server, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-someone-else")
    settings = {"llm_url": mock_llm_server.url, "llm_model": llm.MODEL, "llm_retries": 0}
    run(animals, **settings)
    assert mock_llm_server.received_keys == {"none"}

    monkeypatch.setenv("NERP_LLM_API_KEY", "s3cret-key")
    mock_llm_server.respond = lambda request: 400 if "zebra" in llm.get_candidates(request) else []
    with pytest.raises(NerpError, match=r"Bearer \*\*\*") as failure:
        run(animals, fakes.create_directory_dataset(tmp_path / "other", ["yak", "zebra"]), **settings)
    tables = [query_rows("nerp-work", f"FROM {name}") for (name,) in query_rows("nerp-work", "SHOW TABLES")]
    assert "s3cret-key" in mock_llm_server.received_keys
    assert "s3cret" not in f"{tables}{failure.value}{caplog.text}"
    with pytest.raises(NerpError, match="put the key in NERP_LLM_API_KEY") as failure:
        run(animals, llm_url=mock_llm_server.url.replace("//", "//user:s3cret@"))
    assert "s3cret" not in str(failure.value)


def test_concurrency_is_bounded(build_graph, mock_llm_server):
    mock_llm_server.delay = 0.3
    build_graph([f"class {number}" for number in range(16)], llm_concurrency=4)
    assert 1 < mock_llm_server.max_in_flight <= 4


def test_run_queries_each_scope_without_fallback(run, animals, mock_llm_server, workspace, monkeypatch):
    monkeypatch.setenv("NERP_LLM_URL", mock_llm_server.url)
    monkeypatch.setenv("NERP_LLM_MODEL", llm.MODEL)
    assert run(animals).rows("DISTINCT graph_source", "results") == [("llm",)]
    candidate_counts = Counter(tuple(llm.get_candidates(request)) for request in mock_llm_server.requests)
    assert candidate_counts == {fakes.CLASSES[:3]: 3, fakes.CLASSES[3:]: 3, fakes.CLASSES: 6}
    assert {name for name, _ in query_edges(workspace, "animals/novel")} == set(fakes.CLASSES[3:])

    mock_llm_server.respond = lambda request: 400
    with pytest.raises(NerpError, match="failed a request"):
        run(animals, neighbours=1)
    assert query_rows(workspace.root, "SELECT DISTINCT source FROM graph_edges") == [("llm",)]


def test_incremental_build_matches_full_build(build_graph, mock_llm_server, monkeypatch):
    monkeypatch.setattr(questions, "MAX_PROMPT_CLASSES", 10)
    monkeypatch.setattr(questions, "SHORTLIST_SIZE", 4)
    classes = [f"{first} {second}" for first in fakes.CLASSES for second in fakes.CLASSES]
    build_graph(classes)
    assert {len(llm.get_candidates(request)) for request in mock_llm_server.requests} == {4}
    mock_llm_server.pop_subjects()

    assert build_graph(classes[::-1]).graph.version == 1
    assert mock_llm_server.pop_subjects() == []
    change = build_graph([*classes[1:], "yak"])
    assert 0 < len(mock_llm_server.pop_subjects()) < 18
    assert change.compute_differences()["Added classes"] == ["yak"]
    assert change.compute_differences()["Removed classes"] == ["ant ant"]
    assert change.graph.edges == build_graph([*classes[1:], "yak"], workspace="fresh").graph.edges


def test_refresh_uses_stored_settings_and_isolates_failures(build_graph, refresh, mock_llm_server, workspace):
    build_graph(name="first", domain="cartoons")
    build_graph(name="second")
    mock_llm_server.pop_subjects()
    assert [change.graph.version for change in refresh()] == [1, 1]
    assert mock_llm_server.pop_subjects() == []

    Path("first.json").write_text('["ant", "yak"]')
    Path("second.json").unlink()
    with pytest.raises(NerpError, match=r"second\.json"):
        refresh()
    assert "cartoons" in mock_llm_server.requests[0]["messages"][0]["content"]
    assert query_edges(workspace, "first") == {("ant", "yak"), ("yak", "ant")}
    assert query_edges(workspace, "second")


def test_llm_source_without_server_suggests_install(refresh):
    with pytest.raises(NerpError, match="nerp llm install"):
        refresh(fakes.CLASSES, graph_source="llm")
