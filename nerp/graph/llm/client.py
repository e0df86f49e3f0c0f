"""A client for an OpenAI-compatible server, such as vLLM or Ollama."""

import logging
import re
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import openai
from anyio import fail_after
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, Field, ValidationError
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from nerp.config.options import GraphOptions
from nerp.errors import NerpError, format_truncated_list
from nerp.graph.llm.questions import InvalidReplyError, Question
from nerp.utils.processes import LOOPBACK

logger = logging.getLogger(__name__)

AUTH_ERRORS = (openai.AuthenticationError, openai.PermissionDeniedError)


@dataclass(frozen=True)
class LlmServer:
    url: str
    api_key: str = field(repr=False)

    def __post_init__(self) -> None:
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise NerpError("NERP_LLM_API_KEY has a character that is not printable ASCII.")

    @property
    def is_loopback(self) -> bool:
        return urlsplit(self.url).hostname in (LOOPBACK, "::1", "localhost")

    def redact_key(self, text: str) -> str:
        """Mask the API key in `text`. A server may echo it, possibly with JSON escapes."""
        return re.sub(r"\\*".join(map(re.escape, self.api_key)), "***", text) if self.api_key else text

    def format_excerpt(self, text: str) -> str:
        """Return `text` as one quoted line for an error message, redacted and truncated."""
        line = " ".join(self.redact_key(text).split())
        return repr(line if len(line) <= 400 else f"{line[:200]} ... {line[-200:]}")


# The response fields that nerp reads. The openai package's types do not validate them.
class Message(BaseModel):
    content: str | None = None


class Choice(BaseModel):
    message: Message | None = None
    finish_reason: str | None = None


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)


class ModelEntry(BaseModel):
    id: str


class ModelList(BaseModel):
    data: list[ModelEntry] | None  # Ollama returns null if it has no models


def ask_questions(
    server: LlmServer, options: GraphOptions, questions: Iterator[Question]
) -> Generator[tuple[Question, str | NerpError], None, None]:
    """Yield each of `questions` with its valid reply or its error, in completion order. Raise if `server` fails.

    `questions` is consumed lazily, with at most `options.llm_concurrency` requests in flight.
    """
    client = LlmClient(server, options)
    pending: dict[Future[str | NerpError], Question] = {}
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client.api):
        portal.call(client.check_model)
        try:
            while True:
                for question in islice(questions, options.llm_concurrency - len(pending)):
                    pending[portal.start_task_soon(client.fetch_reply, question)] = question
                if not pending:
                    return
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    yield pending.pop(future), future.result()
        finally:
            for future in pending:
                future.cancel()


class DeadlineHttpClient(openai.DefaultAsyncHttpxClient):
    """Applies a timeout to the entire request. httpx's timeout is per read, so a slow stream never triggers it."""

    def __init__(self, timeout_seconds: float, *, trust_env: bool) -> None:
        super().__init__(trust_env=trust_env)
        self.timeout_seconds = timeout_seconds

    async def send(self, *args: Any, **kwargs: Any) -> Any:
        with fail_after(self.timeout_seconds):
            return await super().send(*args, **kwargs)


class LlmClient:
    def __init__(self, server: LlmServer, options: GraphOptions) -> None:
        self.server = server
        self.options = options
        self.supports_temperature = True
        self.api = openai.AsyncOpenAI(
            base_url=server.url,
            api_key=server.api_key or "none",  # otherwise the user's OPENAI_API_KEY would be sent to this server
            # A proxy from the environment must not receive the key and the class names of a local server.
            http_client=DeadlineHttpClient(options.llm_timeout, trust_env=not server.is_loopback),
            timeout=None,
            max_retries=options.llm_retries,  # 429, 5xx and connection errors, with backoff and Retry-After
        )

    async def check_model(self) -> None:
        """Verify that the server lists the model. Some servers accept any name, which would mislabel the graph."""
        server = self.server
        model = self.options.llm_model
        try:
            body = (await self.api.with_options(max_retries=2).models.with_raw_response.list()).text
            served_models = [entry.id for entry in ModelList.model_validate_json(body).data or []]
        except (*AUTH_ERRORS, TimeoutError) as error:
            raise self._convert_error(error) from None  # the cause may contain the API key
        except openai.APIStatusError:  # there is no model list; the first request reports an invalid model
            return
        except openai.OpenAIError:
            raise NerpError(f"Cannot reach the LLM server at {server.url}.") from None
        except ValidationError:
            raise NerpError(
                f"{server.url} is not an OpenAI-compatible server: "
                f"it returned {server.format_excerpt(body)}; see --llm-url."
            ) from None
        if model not in served_models and f"{model}:latest" not in served_models:  # Ollama lists the implicit tag
            available = format_truncated_list([server.redact_key(name) for name in served_models]) or "none"
            raise NerpError(f"{server.url} does not serve {model} (available: {available}); see --llm-model.")

    async def fetch_reply(self, question: Question) -> str | NerpError:
        """Return the valid reply to `question`, or an error specific to it. Raise if the server itself fails."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type((InvalidReplyError, TimeoutError)),
            stop=stop_after_attempt(self.options.llm_retries + 1),
            wait=wait_exponential(multiplier=0.25, max=4),
            reraise=True,
        )
        try:
            return await retrying(self._fetch_reply_once, question)
        except NerpError as error:
            return error
        except InvalidReplyError as error:
            return NerpError(
                f"{self.options.llm_model} returned {error} for {question.subject!r}: "
                f"{self.server.format_excerpt(error.text)}; try another --llm-model or --llm-url."
            )
        except (*AUTH_ERRORS, openai.NotFoundError) as error:
            raise self._convert_error(error) from None
        except (openai.OpenAIError, TimeoutError) as error:
            if isinstance(error, openai.APIConnectionError | TimeoutError):
                await self.check_model()  # raises if the server is unreachable
            return self._convert_error(error)

    async def _fetch_reply_once(self, question: Question) -> str:
        body = await self._request_completion(question)
        try:
            choice = Completion.model_validate_json(body).choices[0]
        except ValidationError:
            raise InvalidReplyError("an invalid chat completion", body) from None
        content = choice.message and choice.message.content
        if choice.finish_reason == "length":  # not retried, since the same limit would truncate it again
            raise NerpError(
                f"{self.options.llm_model} reached the token limit for {question.subject!r} after "
                f"{self.server.format_excerpt(content or body)}; raise --llm-max-tokens or the server's context length."
            )
        if not content:
            raise InvalidReplyError("an empty reply", body)
        question.parse_reply(content)
        return content

    async def _request_completion(self, question: Question) -> str:
        """Send `question` at temperature 0, or without a temperature if the model rejects that value."""
        if self.supports_temperature:
            try:
                return await self._post_request(question, temperature=0)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if "temperature" not in error.response.text.lower():
                    raise
        body = await self._post_request(question, temperature=openai.omit)
        if self.supports_temperature:  # only this success confirms the cause, since an error may echo the request
            self.supports_temperature = False
            logger.warning("%s rejects temperature 0, so its answers may vary between builds.", self.options.llm_model)
        return body

    async def _post_request(self, question: Question, temperature: float | openai.Omit) -> str:
        response = await self.api.chat.completions.with_raw_response.create(
            model=self.options.llm_model,
            messages=question.messages,
            temperature=temperature,
            max_completion_tokens=self.options.llm_max_tokens or openai.omit,
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "confusable", "schema": question.schema, "strict": True},
            },
        )
        return response.text

    def _convert_error(self, error: Exception) -> NerpError:
        """Return a `NerpError` for `error` that names the relevant option and omits the API key."""
        server = self.server
        options = self.options
        if isinstance(error, AUTH_ERRORS):
            detail = "rejected the key in" if server.api_key else "requires a key; set"
            detail += f" NERP_LLM_API_KEY (HTTP {error.status_code})"
        elif isinstance(error, TimeoutError):
            detail = f"timed out after {options.llm_timeout:g} seconds; see --llm-timeout and --llm-concurrency"
        elif isinstance(error, openai.APIStatusError):
            text = error.response.text
            flags = "--llm-max-tokens" if options.llm_max_tokens and "tokens" in text else "--llm-model and --llm-url"
            detail = f"failed a request with HTTP {error.status_code} and {server.format_excerpt(text)}; see {flags}"
        else:
            cause = server.format_excerpt(str(error.__cause__ or error))
            detail = f"closed the connection before completing its reply ({cause}); see --llm-retries"
        return NerpError(f"The LLM server at {server.url} {detail}.")
