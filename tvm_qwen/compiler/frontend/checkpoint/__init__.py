"""Hugging Face checkpoints of the Qwen3, Qwen2 and Llama family."""
