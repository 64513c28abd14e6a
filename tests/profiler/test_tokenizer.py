import pickle

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from e2am_track.profiler.tally import Tally


def test_a_wrapped_tokenizer_counts_characters_and_tokens_and_is_otherwise_the_same():
    core = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    plain, tally = PreTrainedTokenizerFast(tokenizer_object=core), Tally()
    wrapped = tally.wrap_tokenizer(tally.wrap_tokenizer(plain))
    wrapped.pad_token = "?"

    assert wrapped(["one two", "two"], padding=True, return_tensors="pt")["input_ids"].tolist() == [[1, 2], [2, 0]]
    assert wrapped.encode(text="one") == [1]
    assert tally.wrap_tokenizer(core).encode("two one").ids == [2, 1]
    assert tally.wrap_tokenizer(str.split)("a b") == ["a", "b"]
    assert wrapped.decode([1]) == "one"
    assert tally.totals() == {"preprocessing_ops": (10 + 4) + (3 + 1) + (7 + 2) + (3 + 2)}
    assert isinstance(wrapped, PreTrainedTokenizerBase)
    assert (len(wrapped), plain.pad_token) == (len(plain), "?")
    assert type(pickle.loads(pickle.dumps(wrapped))) is type(plain)


def test_something_else_is_refused():
    with pytest.raises(TypeError, match="got int"):
        Tally().wrap_tokenizer(3)
