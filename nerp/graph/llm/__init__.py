"""Ask an LLM for confusable classes, and manage a vLLM server."""
