"""`Outlook` reads ahead for the text that a grammar will force: keys, brackets, fixed values.

A tree is built before the CPU knows the last step's tokens, so the grammar cannot write its nodes.
It gives hints instead. A JSON grammar allows any spacing, and so forces little by itself. Reading
ahead therefore takes the usual spacing, and passes over each free value.

xgrammar's own `find_jump_forward_string` returns all of the forced text, which a grammar can make
endless. So the text is read from masks here, a token at a time, and the reading can stop anywhere.
"""

import functools
import os
import re
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

_BYTES = 80  # of JSON, which are about the 32 tokens that a hint holds
_PUNCTUATION = (b": ", b", ", b'"', b"{", b"[", b"}", b"]", b":", b",")
_WORD = re.compile(rb'[^:,"{[}\]]*')  # A token such as `":"` must not settle the spacing.
_VALUES = (b"0", b"true", b"null")
_FREE_TEXT = b"~"  # which only a string takes
_MOST_WORDS = 16  # of a mask that have a set bit. With more, the grammar offers a choice.
_MASKS_KEPT = 4096


class Outlook:
    def __init__(self, vocabulary: Sequence[bytes], words: int) -> None:
        """`vocabulary` has each token's bytes, and `words` is a mask's length in int32."""
        self.vocabulary = [*vocabulary, *[b""] * (32 * words - len(vocabulary))]
        self.mask = torch.empty(1, words, dtype=torch.int32)
        self.words = self.mask.numpy()[0]
        self.agreed = functools.lru_cache(_MASKS_KEPT)(self._agreed)

    def stretches(self, matcher: Any, deadline: float) -> list[str]:
        """A stretch is the text between free values. The xgrammar matcher is left as it was."""
        texts, moves, is_in_word = [b""], 0, False
        while max(moves, sum(map(len, texts))) < _BYTES and time.perf_counter() < deadline:
            # Inside a word the mask is quick and nearly always decides. Elsewhere it is slow.
            if is_in_word and (word := self._take_word(matcher)):
                texts[-1] += word
            elif _takes(matcher, _FREE_TEXT):
                if _takes(matcher, b'"' + _FREE_TEXT) or not matcher.accept_string(b'"'):
                    break
                texts.append(b'"')
            elif mark := next(filter(matcher.accept_string, _PUNCTUATION), None):
                texts[-1] += mark
                is_in_word = False
            elif not is_in_word and (word := self._take_word(matcher)):
                texts[-1] += word
                is_in_word = True
            elif any(map(matcher.accept_string, _VALUES)):
                texts.append(b"")
            else:
                break
            moves += 1
        matcher.rollback(moves)
        # The reading may start or stop inside a character.
        return [text.decode(errors="ignore") for text in texts if len(text) > 1]

    def _take_word(self, matcher: Any) -> bytes | None:
        if matcher.is_completed():
            return None
        matcher.fill_next_token_bitmask(self.mask)
        words = self.words.nonzero()[0]
        if len(words) > _MOST_WORDS:
            return None
        text = self.agreed(*words.tolist(), bits=self.words[words].tobytes())
        return text if text and matcher.accept_string(text) else None

    def _agreed(self, *words: int, bits: bytes) -> bytes:
        """All of a mask's tokens agree on the returned text, as far as each of them goes."""
        (places,) = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").nonzero()
        texts = sorted(self.vocabulary[32 * words[place // 32] + place % 32] for place in places)
        longest = [text for text, after in pairwise([*texts, b""]) if not after.startswith(text)]
        common = os.path.commonprefix(longest) or b""  # noqa: RUF071
        return _WORD.findall(common)[0]


def _takes(matcher: Any, text: bytes) -> bool:
    if is_taken := matcher.accept_string(text):
        matcher.rollback(1)
    return bool(is_taken)
