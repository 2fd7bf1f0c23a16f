"""Rendering a stranger's Jinja template within limits.

Jinja's sandbox keeps a template from files and from Python's internals, but one expression can still take hours or all
memory. So this file runs as a process of its own, which answers each line of JSON with another.
"""

import atexit
import faulthandler
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

SECONDS = 10
CHARACTERS = 4_000_000
MEMORY = 2**30

_one_at_a_time = threading.Lock()


def render(template: str, variables: Mapping[str, Any]) -> str:
    """The text, or a `TemplateError`. `variables` must be JSON's types."""
    request = json.dumps([template, variables, SECONDS])
    with _one_at_a_time:
        server, answer = _server(os.getpid()), ""
        try:
            print(request, file=server.stdin, flush=True)
            answer = server.stdout.readline()
        finally:
            if not answer:  # After an interrupt too, or the next request would get this one's answer.
                _stop(server)
    text, error = json.loads(answer) if answer else (None, f"it gave no result within {SECONDS} seconds")
    if text is None:
        raise TemplateError(error)
    return text


@cache
def _server(owner: int) -> Any:
    """Each `owner` has its own, so that forked processes do not share one. Ctrl-C does not reach it."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen([sys.executable, "-P", __file__], **pipes, text=True, start_new_session=True)
    atexit.register(_stop, server)
    return server


def _stop(server: subprocess.Popen) -> None:
    _server.cache_clear()
    with suppress(BrokenPipeError), server:
        server.kill()


def _serve() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    for line in sys.stdin:
        template, variables, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # Unlike a Python timer, it also ends a long C call.
        try:
            text = _compile(template).render(variables)
            answer = (text, None) if len(text) <= CHARACTERS else (None, f"it wrote over {CHARACTERS:,} characters")
        except MemoryError:
            answer = None, f"it needs over {MEMORY // 2**20:,} MiB of memory"
        except Exception as error:
            answer = None, str(error)[:1000]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


class _Generation(Extension):
    """transformers' tag around the assistant's text, which changes no character."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    """With the helpers that chat templates expect."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML.
    return sandbox.from_string(template, {"raise_exception": refuse, "strftime_now": time.strftime})


if __name__ == "__main__":
    _serve()
