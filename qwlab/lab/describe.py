"""A token, a reply or an engine in a few words, for the terminal, the figures and the widgets."""

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.report import GIB
from qwlab.text.tokenizer import Tokenizer


def describe_reply(reply: Completion) -> str:
    timings, cached = reply.timings, f" ({reply.cached_tokens:,} cached)" if reply.cached_tokens else ""
    rate = f" at {timings.tokens_per_s:,.1f} tokens/s" if timings.tokens_per_s else ""
    first = "" if timings.first_token_s is None else f", first token after {timings.first_token_s:.2f} s"
    ending = {"length": " Cut off by the length limit.", "abort": " Stopped."}.get(reply.finish_reason, "")
    return f"{count(len(reply.tokens), 'token')}{rate}; prompt of {reply.prompt_tokens:,}{cached}{first}.{ending}"


def describe_engine(engine: InferenceEngine) -> str:
    status, memory = engine.status(), engine.memory()
    weights = sum(device.parts["weights"] for device in memory.devices)
    return (
        f"{status.model} on {status.device} in {status.dtype}. "
        f"Memory: {memory.total_bytes / GIB:.2f} GiB set aside, {weights / GIB:.2f} GiB of it weights."
    )


def spell(tokenizer: Tokenizer, token: int, before: bytes = b"") -> str:
    """A token's text, with bytes that are no whole character as \\xe9. `before` is the start of an unfinished one."""
    if not (tokenizer.available and tokenizer.has_text(token)):
        return f"<{token}>"
    return (before + tokenizer.token_bytes(token)).decode(errors="backslashreplace")


def token_text(engine: InferenceEngine, token: int) -> str:
    return spell(engine.tokenizer, token) if engine.tokenizer.available else str(token)


def count(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"
