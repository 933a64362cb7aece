"""Llama, and the many models that are saved as one."""

from tvm_qwen.models.family import Family


class Llama(Family):
    model_type = architecture = "llama"
    gguf_keys = Family.gguf_keys | {"sliding_window": "attention.sliding_window"}
    gguf_interleaves = True

    def window(self, index: int) -> int | None:
        """A GGUF file that states one is a Mistral."""
        if self.tensors is None:
            return super().window(index)
        return self.fields.integer("sliding_window", 0, least=0) or None


FAMILIES = [Llama]
