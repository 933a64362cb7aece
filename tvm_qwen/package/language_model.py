"""What a package that was compiled from a checkpoint says about itself."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, NamedTuple, Self

from msgspec import Meta

from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Tensor
from tvm_qwen.package.signature import (
    EMBEDDING,
    LENGTHS,
    LOGITS,
    NEXT_TOTALS,
    SLOT_TABLE,
    TOTALS,
    is_embedding_model,
)
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.schema import decode

MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN = 1 << 20, 16
_TENSORS = ("token_ids", "positions", "sequences", "block_table", "picks")

CANNOT_GENERATE = (
    "this is an embedding model: it gives one vector for a text, and cannot generate or chat; "
    "compile it and use `tvm-qwen run`"
)


class SlotRoute(NamedTuple):
    """A row of the slot table: where a sequence's recurrent state lies after each position.

    That is in `resumed` before position `start`, then in `kept` before `cut`, and then in `own`.
    """

    own: int
    kept: int = 0
    cut: int = 0
    resumed: int = 0
    start: int = 0


@dataclass(frozen=True)
class LanguageModel:
    """The limits of a package, its checkpoint's defaults, and the tensors that its entries share.

    `prefill` and `decode` turn rows of tokens into hidden states. `prefill_head` and `decode_head`
    turn the rows that `picks` names into logits. The `decode` pair takes just one row. An
    embedding model's heads pool the rows up to the one pick instead.
    """

    vocab_size: int
    max_length: int
    max_batch: int
    chunk_rows: int
    block_tokens: int
    cache_blocks: int
    defaults: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    not_applied: tuple[str, ...] = ()
    penalty_window: Annotated[int, Meta(ge=0)] = 0
    """How many of the latest tokens a repetition penalty covers. 0 is all of them."""
    state_slots: Annotated[int, Meta(ge=0)] = 0
    """How many copies of its recurrent state it has room for. 0 if it has no such state."""
    rope_switch: Annotated[int, Meta(ge=0)] = 0
    """A sequence of more tokens turns by other tables, and so has other keys. 0 if none does."""

    @classmethod
    def for_generating(cls, package: Package) -> Self:
        """Refuses a package that has no token loop."""
        if is_embedding_model(package.extras):
            raise InputError(CANNOT_GENERATE)
        return cls.of(package)

    @classmethod
    def of(cls, package: Package) -> Self:
        facts: Any = package.extras.get("language_model")
        if facts is None:
            raise InputError(
                f"{package.path} was compiled from an ONNX graph, so it cannot generate text; "
                "use `tvm-qwen run`, or compile a Hugging Face checkpoint"
            )
        try:
            body, head = map(package.program.entry, ("prefill", "prefill_head"))
            tensors = {each.name: each for each in (*head.inputs, *head.outputs, *body.inputs)}
            pools = is_embedding_model(package.extras)
            names = (*_TENSORS, *((EMBEDDING, TOTALS, NEXT_TOTALS) if pools else (LOGITS,)))
            names += (SLOT_TABLE,) if "state_slots" in facts else ()
            names += (LENGTHS,) if "rope_switch" in facts else ()
            derived = {
                "chunk_rows": body.max_rows,
                "tensors": {name: tensors[name] for name in names},
                "not_applied": dict(facts["defaults"]).get("not_applied", ()),
                "penalty_window": facts["defaults"].get("penalty_window", 0),
            }
            return decode(cls, facts | derived)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{package.path} has a damaged description of its model ({error!r}); "
                "compile it again"
            ) from None

    def check_length(self, text: str, name: str) -> None:
        """Refuses a text that is far too long, before the tokenizer spends minutes on it."""
        limit = max(MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN * self.max_length)
        if len(text) > limit:
            raise InputError(
                f"{name} has {len(text):,} characters, over the limit of {limit:,} for a context "
                f"of {self.max_length:,} tokens; shorten it"
            )

    def checked_ids(self, token_ids: Iterable[object], name: str) -> list[int]:
        """The ids, if there are any, and they are in the vocabulary and fit the context."""
        tokens, ids = list(token_ids), []
        if len(tokens) > self.max_length:
            raise InputError(
                f"{name} has {len(tokens):,} tokens, but the context holds {self.max_length:,}; "
                "shorten it, or compile with a larger --max-length"
            )
        for token in tokens:
            if isinstance(token, float) and token.is_integer():  # as data frames save them
                token = int(token)  # noqa: PLW2901
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise InputError(f"{name} holds {token!r:.40}, which is not a token id")
            if not 0 <= int(token) < self.vocab_size:
                raise InputError(
                    f"{name} holds the id {token}, but the model's ids are 0 to "
                    f"{self.vocab_size - 1}"
                )
            ids.append(int(token))
        if not ids:
            raise InputError(f"{name} is empty; give at least one token")
        return ids
