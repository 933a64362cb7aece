"""A user's program, which uses every public name. It runs among the other fixtures."""

from pathlib import Path

import numpy as np

import tvm_qwen
from tvm_qwen.generation.engine import Engine


class Watcher:
    def __init__(self):
        self.stages, self.notes = set(), []

    def advance(self, stage, done, total, detail=""):
        self.stages.add(stage)

    def note(self, message):
        self.notes.append(message)


watcher: tvm_qwen.Progress = Watcher()
flags: tvm_qwen.CompileFlags = {"harts": 1, "input_shapes": {"x": (9, 40)}, "dump_code": ["c"]}

tuned = tvm_qwen.tune("matmul.onnx", "tuned.jsonl", trials=1, tasks=[0], tuner="random", **flags)
assert (tuned.trials_measured, len(tuned.tasks)) == (1, 1)

compiled = tvm_qwen.compile(
    "matmul.onnx", "compiled", tuning_records="tuned.jsonl", progress=watcher, **flags
)
assert 1 <= compiled.kernels_from_records <= compiled.kernels
assert isinstance(compiled.package, tvm_qwen.Package)
assert compiled.package.path == Path("compiled")
assert watcher.stages

timings = tvm_qwen.bench("matmul.onnx", repeat=1, **flags)
assert all(row["is_right"] and row["seconds"] > 0 for row in timings.results)

package = tvm_qwen.Package.open("onnx-fixed")
ran = tvm_qwen.run(package, dict(np.load("ids.npz")), "ran.npz", repeat=2, timeout=120)
assert len(ran.seconds) == 2
assert np.array_equal(ran.outputs["logits"], np.load("ran.npz")["logits"])
last = ran.outputs["logits"][-1]
assert ran.top("logits", 1) == [(last.argmax(), last.max())]

passed = tvm_qwen.validate(package, "ids.npz", reference="model.onnx", per_layer=True)
assert (passed.verdict, passed.first_divergence, len(passed.unchecked)) == ("PASS", None, 0)
assert passed.max_abs_error < 1e-4
assert [output.name for output in passed.outputs] == ["logits"]
assert passed.nodes
failed = tvm_qwen.validate(package, "ids.npz", reference="other.onnx", per_layer=True)
assert failed.verdict == "FAIL"
assert failed.first_divergence is not None

found = tvm_qwen.inspect(package)
assert [port.name for port in found.signature.inputs] == ["ids"]
assert [tuple(port.shape) for port in found.signature.outputs] == [(7, 37)]
assert (found.memory_map.harts, found.options["numerics"]) == (2, "fixed")
assert found.kernels[0].macs > 0

assert (tvm_qwen.export(package, "exported") / "Makefile").is_file()

health = tvm_qwen.doctor(clear_cache=False)
assert health.ok
assert all(check.ok for check in health.checks)
assert health.cache_bytes >= 0

sampling = tvm_qwen.Sampling(greedy=True, max_new_tokens=4)
tokens, completions = [], []
answers = tvm_qwen.generate(
    "checkpoint-int8",
    ["Once upon a time", [5, 17, 42]],
    sampling,
    on_token=tokens.append,
    on_completion=completions.append,
)
assert answers == completions
for index, answer in enumerate(answers):
    assert list(answer.token_ids) == [token.token_id for token in tokens if token.index == index]
    assert answer.text == "".join(token.text for token in tokens if token.index == index)
    assert answer.finish_reason == "length"
    assert min(answer.prefill_seconds, answer.decode_seconds, answer.sampling_seconds) >= 0

with Engine(tvm_qwen.Package.open("checkpoint-int8")) as engine:
    prompt = list(range(40))
    (first,) = engine.generate([prompt], sampling)
    *_, token = engine.stream([prompt], sampling)
    assert token.completion.token_ids == first.token_ids
    assert (first.prompt_tokens, first.cached_tokens) == (40, 0)
    assert token.completion.cached_tokens > 0

with tvm_qwen.chat("checkpoint-int8", sampling, system="Be brief.") as chat:
    said = chat.ask("Hello").text
    chat.reset()
    assert "".join(token.text for token in chat.stream("Hello")) == said

try:
    tvm_qwen.run("no-such-package")
except tvm_qwen.InputError as error:
    refusal = error
assert isinstance(refusal, tvm_qwen.TvmQwenError)
