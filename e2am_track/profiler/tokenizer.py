"""Counts a tokenizer's work: one operation for each character that it reads and each token that it makes."""

from collections.abc import Callable, Mapping
from typing import Any

from e2am_track.safety import guarded

_ENCODERS = frozenset({"encode", "encode_batch", "encode_plus", "batch_encode_plus", "tokenize", "apply_chat_template"})
_TEXTS = ("text", "text_pair", "text_target", "text_pair_target", "sequence", "pair", "input", "conversation")


class CountingTokenizer:
    """Behaves as the tokenizer does, `isinstance` included. A pickled or copied one is the plain tokenizer."""

    def __init__(self, tokenizer: Any, add: Callable[[int], None]) -> None:
        if not callable(tokenizer) and not any(hasattr(tokenizer, name) for name in _ENCODERS):
            raise TypeError(f"Expected a tokenizer, which is callable or has `encode`; got {type(tokenizer).__name__}.")
        plain = vars(tokenizer)["__wrapped__"] if type(tokenizer) is CountingTokenizer else tokenizer
        vars(self).update(__wrapped__=plain, _add_operations=add)

    def _counted(self, encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = encode(*args, **kwargs)
        with guarded("counting a tokenizer's work"):
            texts = [*args[:2], *(kwargs[name] for name in _TEXTS if name in kwargs)]
            self._add_operations(_characters(texts) + _tokens(result))
        return result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._counted(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        return (lambda *args, **kwargs: self._counted(found, *args, **kwargs)) if name in _ENCODERS else found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)  # so that loading it does not need this package


def _characters(text: Any) -> int:
    if isinstance(text, Mapping):  # a chat message
        return _characters(text.get("content"))
    return len(text) if isinstance(text, str) else sum(map(_characters, text)) if isinstance(text, list | tuple) else 0


def _tokens(result: Any) -> int:
    if isinstance(result, Mapping):
        return _tokens(result.get("input_ids")) + _tokens(result.get("labels"))
    if hasattr(result, "shape"):
        return int(result.numel() if hasattr(result, "numel") else result.size)
    if isinstance(result, list | tuple):
        return len(result) if not result or isinstance(result[0], int | str) else sum(map(_tokens, result))
    return len(result) if hasattr(type(result), "ids") else 0
