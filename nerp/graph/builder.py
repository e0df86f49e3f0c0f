"""Build graphs: prepare each graph's questions, send all uncached ones to the LLM, then assemble the edges."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import GraphOptions
from nerp.correctors.nerp.neighbours import find_nearest_neighbours
from nerp.errors import NerpError
from nerp.graph import versions
from nerp.graph.graph import Answer, Graph, GraphChange
from nerp.graph.llm import questions, vllm
from nerp.graph.llm.questions import InvalidReplyError, Question
from nerp.graph.spec import GraphSpec
from nerp.pipeline.class_features import encode_zero_shot_classes
from nerp.pipeline.context import RunContext
from nerp.utils.files import load_json, save_json
from nerp.utils.hashing import fingerprint

logger = logging.getLogger(__name__)

# Identical for every dataset, so that a graph depends only on the class names.
PROMPT_TEMPLATE = "a photo of a {}."
NEUTRAL_NAME = "object"


@dataclass(frozen=True)
class GraphBuilder:
    """A graph's specification, with its questions if its source is the LLM."""

    spec: GraphSpec
    questions: list[Question]

    @property
    def llm_settings(self) -> tuple[object, ...]:
        """A grouping key: builders with equal values use the same server."""
        options = self.spec.options
        return options.llm_url, options.llm_model, options.llm_max_tokens, options.vllm_quantization, options.vllm_args

    def load_answers(self, context: RunContext) -> list[Answer | None]:
        """Return the cached answer to each question, or None on a cache miss."""
        return [_load_cached_answer(context, self.spec.options, question) for question in self.questions]

    def find_unanswered_questions(self, context: RunContext) -> list[Question]:
        answers = self.load_answers(context)
        return [question for question, answer in zip(self.questions, answers, strict=True) if answer is None]


def prepare_questions(context: RunContext, spec: GraphSpec) -> GraphBuilder:
    """Return a builder with one question for each class of `spec`, or none if its source is not the LLM."""
    if spec.source != "llm" or len(spec.classes) < 2:
        return GraphBuilder(spec, [])
    shortlists = [spec.classes] * len(spec.classes)
    if not questions.fits_in_prompt(spec.classes):
        shortlists = [tuple(sorted(names)) for names in _find_nearest_classes(context, spec, questions.SHORTLIST_SIZE)]
    class_questions = [
        Question(class_name, shortlist, spec.domain, spec.options.neighbours)
        for class_name, shortlist in zip(spec.classes, shortlists, strict=True)
    ]
    return GraphBuilder(spec, class_questions)


def ask_llm(context: RunContext, builders: Sequence[GraphBuilder]) -> dict[str, NerpError]:
    """Send the unanswered questions of `builders` to one LLM, caching each reply so that a build can resume.

    Return the error of each graph with a failed question, by graph name. Raise if the server itself fails.
    """
    options = builders[0].spec.options
    errors: dict[str, NerpError] = {}
    with context.workspace.lock("llm"):
        unanswered = {}
        graph_names_by_key = defaultdict(list)
        for builder in builders:
            for question in builder.find_unanswered_questions(context):
                unanswered[question.key] = question
                graph_names_by_key[question.key].append(builder.spec.name)
        if not unanswered:
            return errors
        from nerp.graph.llm import client  # slow to import, and most runs send no request

        logger.info("Asking %s %d questions", options.llm_model, len(unanswered))
        # Evaluated lazily, so that a question is skipped once all its graphs have failed.
        pending = (
            question
            for key, question in unanswered.items()
            if any(name not in errors for name in graph_names_by_key[key])
        )
        with _open_server(context, options) as (url, api_key):
            server = client.LlmServer(url, api_key)
            with closing(client.ask_questions(server, options, pending)) as replies:
                progress = context.track_progress(replies, "Asking the LLM", len(unanswered), "questions asked")
                for question, reply in progress:
                    if isinstance(reply, NerpError):
                        for name in graph_names_by_key[question.key]:
                            errors.setdefault(name, reply)
                    else:
                        save_json(_get_reply_path(context, options, question), reply)
    return errors


def build_graph(context: RunContext, builder: GraphBuilder) -> GraphChange:
    """Assemble the graph of `builder`, and store it as the latest version under its name."""
    spec = builder.spec
    options = spec.options
    answers = spec.imported_answers
    model = None
    prompt_hash = None
    if spec.source == "llm":
        model = options.llm_model
        prompt_hash = questions.compute_prompt_hash(spec.domain, options.neighbours)
        answers = tuple(filter(None, builder.load_answers(context)))
        if len(answers) < len(builder.questions):
            raise NerpError(f"Answers for the graph {spec.name} are missing from the cache; build it again.")
    elif spec.source == "embedding":
        model = resolve_backbone(context.workspace, options.backbone, options.pretrained).label
        neighbours = _find_nearest_classes(context, spec, options.neighbours)
        answers = tuple(
            Answer(class_name=class_name, named=tuple(names))
            for class_name, names in zip(spec.classes, neighbours, strict=True)
        )
    graph = Graph(
        name=spec.name,
        classes=spec.classes,
        source=spec.source,
        model=model,
        prompt_hash=prompt_hash,
        answers=answers,
        classes_file=spec.classes_file,
        pairs_file=spec.pairs_file,
        settings=spec.settings,
    )
    return versions.commit_graph(context.workspace, graph)


def _find_nearest_classes(context: RunContext, spec: GraphSpec, count: int) -> list[list[str]]:
    """Return up to `count` neighbours of each class of `spec` by text embedding, nearest first."""
    backbone = resolve_backbone(context.workspace, spec.options.backbone, spec.options.pretrained)
    vectors = encode_zero_shot_classes(context, backbone, [NEUTRAL_NAME, *spec.classes], (PROMPT_TEMPLATE,))
    neighbours = find_nearest_neighbours(vectors[1:], vectors[0], count)
    return [[spec.classes[index] for index in row] for row in neighbours]


@contextmanager
def _open_server(context: RunContext, options: GraphOptions) -> Iterator[tuple[str, str]]:
    """Yield the URL and API key of the server at `options.llm_url`, or of a managed vLLM if that is unset."""
    if options.llm_url:
        yield options.llm_url, os.environ.get("NERP_LLM_API_KEY", "").strip()
        return
    from nerp.backbones.devices import cuda

    log_path = context.workspace.logs / "vllm.log"
    with context.lock_all_gpus(), vllm.run_server(options, cuda.get_memory_sizes(), log_path) as url_and_key:
        yield url_and_key


def _load_cached_answer(context: RunContext, options: GraphOptions, question: Question) -> Answer | None:
    """Return the cached answer to `question`. It is validated again, since older releases cached invalid replies."""
    reply = load_json(_get_reply_path(context, options, question))
    try:
        return question.parse_reply(reply) if isinstance(reply, str) else None
    except InvalidReplyError:
        return None


def _get_reply_path(context: RunContext, options: GraphOptions, question: Question) -> Path:
    key = fingerprint(options.llm_model, options.vllm_quantization, question)
    return context.workspace.cache / "answers" / key[:2] / f"{key}.json"
