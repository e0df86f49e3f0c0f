"""Build graphs of confusable classes."""

from nerp.graph import builder
from nerp.tasks.caching import task

prepare_questions = task(builder.prepare_questions)
ask_llm = task(builder.ask_llm)
build_graph = task(builder.build_graph)
