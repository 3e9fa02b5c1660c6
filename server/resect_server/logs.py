"""One stream of lines on standard error, the libraries' among them: JSON, unless that is a terminal."""

import logging
import sys

import structlog
import transformers
from structlog.stdlib import ProcessorFormatter
from structlog.typing import Processor


def configure() -> None:
    """By way of `logging`, which drops a line that it cannot write, so that a full disk under the log fails no call."""
    stamps: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper(fmt="iso")]
    renderer: Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(repr_native_str=True)
    last: list[Processor] = [ProcessorFormatter.remove_processors_meta, structlog.processors.format_exc_info, renderer]
    handler = logging.StreamHandler()
    handler.setFormatter(ProcessorFormatter(processors=last, foreign_pre_chain=stamps))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    own = logging.getLogger("resect")
    own.setLevel(logging.INFO)
    structlog.configure([*stamps, ProcessorFormatter.wrap_for_formatter], logger_factory=lambda *_: own)
    transformers.logging.disable_progress_bar()
    for library in map(logging.getLogger, ("transformers", "huggingface_hub")):
        library.handlers.clear()
        library.propagate = True
