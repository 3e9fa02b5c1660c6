"""Text to tokens and back."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from resect_server.errors import InvalidRequest, StartError

type Tokens = tuple[int, ...]
_VERBATIM: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class Vocabulary:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, size: int, context: int, stop: int | list[int] | None
    ) -> None:
        self._tokenizer = tokenizer
        self.size, self.context = size, context
        self.has_chat = bool(tokenizer.chat_template)
        self.stop_ids = {
            i for i in (*(stop if isinstance(stop, list) else [stop]), tokenizer.eos_token_id) if i is not None
        }
        self.special_ids = {i for i in (*tokenizer.all_special_ids, *self.stop_ids) if i < size}
        if not self.fragment("a"):
            raise StartError("the model has no tokenizer files")

    def encode(self, text: str) -> Tokens:
        """A text from its start, with a BOS token where the model uses one."""
        return tuple(self._tokenizer(text, verbose=False).input_ids)

    def fragment(self, text: str) -> Tokens:
        """A text as it stands in the midst of another."""
        return tuple(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), **_VERBATIM))

    def continuation(self, tokens: Tokens, start: int) -> str:
        """The text that `tokens[start:]` add. Decoded alone, they can lose their leading space."""
        return self.decode(tokens)[len(self.decode(tokens[:start])) :]

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """A conversation up to the start of the assistant's reply. It holds its own BOS: encode it as a fragment."""
        if not self.has_chat:
            raise InvalidRequest("this model has no chat template: send a prompt instead of messages")
        try:
            conversation = [dict(message) for message in messages]
            return str(self._tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            raise InvalidRequest(f"the model's chat template refuses these messages: {error}") from error

    def encode_request(self, request: str) -> Tokens:
        """One user's message, up to the start of the reply."""
        return self.fragment(self.render_chat([{"role": "user", "content": request}]))

    def piece(self, token: int) -> str:
        """One token as a person would want to see it, a special one too."""
        return str(self._tokenizer.decode([token])) if token in self.special_ids else self.pieces[token]

    @cached_property
    def pieces(self) -> list[str]:
        """The text of each token in the midst of a text, by id."""
        lead = self.fragment("a")
        known = min(self.size, len(self._tokenizer))
        pairs = self._tokenizer.batch_decode([[*lead, token] for token in range(known)], **_VERBATIM)
        start = len(self.decode(lead))
        return [text[start:] for text in pairs] + [""] * (self.size - known)
