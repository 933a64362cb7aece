"""The text model of a checkpoint that also holds a vision tower."""

import re
from collections.abc import Collection
from dataclasses import replace

from tvm_qwen.models.family import Family
from tvm_qwen.models.fields import Fields

# These describe the whole checkpoint, so they stand beside `text_config`.
_OUTER = (
    "architectures", "auto_map", "quantization_config", "tie_word_embeddings",
    "dtype", "torch_dtype",
)  # fmt: skip
# transformers 4 and 5 nest the text model in opposite ways.
_NESTING = re.compile(r"^(model\.)?language_model\.(model\.)?")


class TextOnly(Family):
    """Comes before the text model's own family among the bases."""

    architecture: str | None = None  # the converter writes the text model alone
    remark: str | None = "Taking only the text model. The vision tower is left out."
    # How the keys of the other parts begin.
    left_out: tuple[str, ...]

    def __init__(self, fields: Fields, tensors: Collection[str] | None = None) -> None:
        text = fields.section("text_config")
        outer = {name: fields.get(name) for name in _OUTER if name in fields}
        labels = {text.prefix + name: name for name in outer}
        super().__init__(replace(text, values=text.values | outer, labels=labels), tensors)

    def weight_key(self, stored: str) -> str | None:  # type: ignore[override]
        if stored.startswith(self.left_out):
            return None
        return super().weight_key(_NESTING.sub("", stored))
