"""The fields of config.json that describe rotary position embeddings."""

import math

from tvm_qwen.compiler.frontend.checkpoint.fields import Fields
from tvm_qwen.reference.rope import Linear, Llama3, Rope, Yarn

_TYPES = ("default", "linear", "yarn", "llama3")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_rope(config: Fields, head_dim: int, max_positions: int) -> Rope:
    """Reads transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    fields = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = fields.choice(fields.spelling("rope_type", "type"), _TYPES, "default")
    # transformers ignores the fields that a type does not have, such as vLLM's `attn_factor`.
    for name, value in fields.values.items():
        if isinstance(value, dict):
            raise fields.error(name, "all layers must have the same RoPE")
    for place in (config, fields):
        place.require_neutral("partial_rotary_factor", 1, "only whole heads can be rotated")
    theta = _read_theta(config)
    if kind == "default":
        return Rope(head_dim, theta)
    if kind == "linear":
        return Rope(head_dim, theta, Linear(_read_factor(fields)))

    original = (config if _ORIGINAL_LENGTH in config else fields).integer(
        _ORIGINAL_LENGTH, max_positions
    )
    if kind == "llama3":
        low = fields.number("low_freq_factor")
        high = fields.number("high_freq_factor", above=low)
        return Rope(head_dim, theta, Llama3(_read_factor(fields), original, low, high))

    factor = _read_factor(fields, max_positions / original)
    fast, slow = fields.number("beta_fast", 32), fields.number("beta_slow", 1)
    yarn = Yarn(factor, original, fast, slow, fields.flag("truncate", True))
    return Rope(head_dim, theta, yarn, _read_attention_factor(fields, factor))


def _read_theta(config: Fields) -> float:
    """Versions of transformers prefer different places, so all that give it must agree."""
    places = [config, config.section("rope_parameters"), config.section("rope_scaling")]
    first, *others = [place for place in places if "rope_theta" in place] or [config]
    theta = first.number("rope_theta", 10000, above=1)
    for place in others:
        place.require_neutral("rope_theta", theta, f'"{first.prefix}rope_theta" is {theta}')
    return theta


def _read_factor(fields: Fields, default: float | None = None) -> float:
    factor = fields.number("factor", default)
    if factor < 1:
        raise fields.error("factor", "it must be at least 1")
    return factor


def _read_attention_factor(fields: Fields, factor: float) -> float:
    def gain(mscale: float) -> float:
        return 0.1 * mscale * math.log(factor) + 1

    default = gain(1)
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        default = gain(fields.number("mscale")) / gain(fields.number("mscale_all_dim"))
    return fields.number("attention_factor", default)
