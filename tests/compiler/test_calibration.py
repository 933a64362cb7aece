import shutil
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import tvm_qwen
from checkpoint_files import edit_tensors
from command_line import CHECKPOINT, DATA
from tvm_qwen.api.cache_key import CacheKey
from tvm_qwen.compiler import calibration
from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import design, read
from tvm_qwen.numerics.layout import Stream
from tvm_qwen.numerics.scale_search import best_scales
from tvm_qwen.package.fitted import read_fitted
from tvm_qwen.system.progress import SILENT

MIXTURE = DATA / "checkpoints" / "qwen3-moe"
FLAGS = {"numerics": "int4", "target": "host", "harts": 1, "max_length": 96, "chunk_rows": 16}
UP = "model.layers.1.mlp.up_proj.weight"


class Notes(list):
    note = list.append

    def advance(self, *_):
        pass


def planned(model, progress=SILENT, **flags):
    return read(model, CompileOptions(**FLAGS | flags), Extensions.of([]), progress)


def weighted_error(groups, scales, costs):
    rounded = np.rint(groups / np.where(scales, scales, np.inf)).clip(-8, 7) * scales
    return (np.square(rounded - groups) * costs).sum()


@pytest.fixture
def groups():
    return np.random.default_rng(0).normal(0, 900, (700, 3, 32)).astype(np.float32)


def test_the_search_beats_the_largest_weights_scale_and_follows_the_importance(groups):
    costs = np.random.default_rng(1).lognormal(0, 2, (3, 32))
    largest = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    plain, weighted = (best_scales(groups, each, np.rint) for each in (None, costs))
    assert weighted_error(groups, plain, 1) < 0.92 * weighted_error(groups, largest / -8, 1)
    assert weighted_error(groups, weighted, costs) < 0.75 * weighted_error(groups, plain, costs)


def test_a_groups_scale_does_not_depend_on_the_others(groups):
    together = best_scales(groups, None, np.asarray)
    assert all(best_scales(groups[n, 0], None, np.asarray) == together[n, 0] for n in range(50))


@pytest.mark.parametrize("scale", [0, 1, -3, 500])
@pytest.mark.parametrize("cost", [0, 1e-300, 1e300])
def test_weights_that_fit_four_bits_are_kept(scale, cost):
    groups = np.float32(scale) * np.array([np.arange(32) % 16 - 8, np.arange(32) % 15 - 7], "f")
    assert weighted_error(groups, best_scales(groups, np.full(32, cost), np.rint), 1) == 0


def compiled(model, output, **flags):
    return tvm_qwen.compile(tvm_qwen.load(model, **FLAGS | flags), output).package


def is_as_compiled(package, model):
    result = tvm_qwen.validate(package, reference=model)
    return not any(output.failure for output in result.as_compiled)


def digests(model, **flags):
    return {key: each.digest for key, each in planned(model, **flags).fitted.items()}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return compiled(CHECKPOINT, tmp_path_factory.mktemp("calibrated") / "p")


def test_calibration_brings_the_logits_nearer(package, tmp_path):
    bare = shutil.copytree(CHECKPOINT, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*"))
    ours, plain = (
        tvm_qwen.validate(each, reference=CHECKPOINT)
        for each in (package, compiled(bare, tmp_path / "p"))
    )
    assert ours.verdict == "PASS"
    assert ours.outputs[0].mean_kl < 0.8 * plain.outputs[0].mean_kl


@pytest.mark.parametrize("threads", [1, 3])
def test_calibrating_again_gives_the_same_weights(package, threads):
    with threadpool_limits(threads):
        again = digests(CHECKPOINT)
    assert again == {key: each.digest for key, each in read_fitted(package).items()}


def test_validate_does_not_take_the_weights_of_another_model(package, tmp_path):
    other = shutil.copytree(CHECKPOINT, tmp_path / "other")
    edit_tensors(other, lambda tensors: {UP: tensors[UP] * 1.01})
    assert not is_as_compiled(package, other)


def test_validate_does_not_take_weights_that_were_packed_wrongly(tmp_path, monkeypatch):
    def faulty(stream, vectors, panel, pack=Stream.pack):
        if stream.numbers.is_searched:
            vectors = vectors._replace(levels=np.maximum(vectors.levels, -7))
        return pack(stream, vectors, panel)

    with monkeypatch.context() as patch:
        patch.setattr(Stream, "pack", faulty)
        package = compiled(CHECKPOINT, tmp_path / "p")
    assert not is_as_compiled(package, CHECKPOINT)


def test_a_mixture_with_idle_experts_and_uneven_features_is_as_compiled(tmp_path):
    def unbalance(tensors):
        gains = np.resize(np.float32([1, 2**9, 2**18]), len(tensors["model.norm.weight"]))
        for key in tensors:
            if key.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
                tensors[key] = tensors[key] / gains
            elif key.split(".")[-2] in (
                "q_proj",
                "k_proj",
                "v_proj",
                "gate",
                "gate_proj",
                "up_proj",
            ):
                tensors[key] = tensors[key] * gains
        return tensors

    model = shutil.copytree(MIXTURE, tmp_path / "model")
    shutil.copy(CHECKPOINT / "tokenizer.json", model)
    edit_tensors(model, unbalance)
    (tmp_path / "text.txt").write_text("A")
    package = compiled(model, tmp_path / "p", calibration=tmp_path / "text.txt")
    assert any(".experts." in key for key in read_fitted(package))
    result = tvm_qwen.validate(package, reference=model)
    assert not any(output.failure for output in result.as_compiled)
    # Seeded weights round badly, but far better than with a balance that calibration overlooked.
    assert result.same_experts[0].mean_kl < 1


def test_the_users_text_counts_however_it_was_saved(package, tmp_path):
    text, path = "A text of the user's own.\n" * 9, tmp_path / "text.txt"
    path.write_text(text)
    first = digests(CHECKPOINT, calibration=path)
    path.write_text(text, "utf-16", newline="\r\n")
    assert digests(CHECKPOINT, calibration=path) == first
    assert first[UP] != read_fitted(package)[UP].digest


def test_every_sequence_begins_as_the_tokenizer_begins_a_text():
    class WithStart:
        def encode(self, text, name):
            return [1, 2]

    config = replace(planned(CHECKPOINT).checkpoint.config, max_positions=3)
    found = calibration._sequences([1, 5, 6, config.vocab_size, 7], WithStart(), config)
    assert found == [[1, 5, 6], [1, 7]]


def test_planning_a_package_does_not_calibrate(monkeypatch):
    monkeypatch.setattr(calibration, "fit", lambda *_: pytest.fail("it calibrated"))
    model = planned(CHECKPOINT)
    assert model.fitted
    design(model, CompileOptions(**FLAGS))


def test_a_model_with_no_tokenizer_is_searched_unweighted_and_says_so(tmp_path):
    notes = Notes()
    assert not planned(MIXTURE, notes).fitted
    assert any("unweighted" in note and "no tokenizer" in note for note in notes)
    with pytest.raises(tvm_qwen.InputError, match=r"--calibration .*no tokenizer"):
        planned(MIXTURE, calibration=CHECKPOINT / "config.json")
    with pytest.raises(tvm_qwen.InputError, match="goes with --numerics int4"):
        planned(CHECKPOINT, numerics="int8", calibration=CHECKPOINT / "config.json")


def test_the_cache_goes_by_the_texts_content(tmp_path):
    def key(path):
        return CacheKey.of(CHECKPOINT, CompileOptions(**FLAGS, calibration=path), SILENT)

    (text := tmp_path / "a.txt").write_text("one")
    first = key(text)
    assert key(shutil.copy(text, tmp_path / "b.txt")).name == first.name != key(None).name
    text.write_text("two")
    assert key(text).name != first.name
    assert first.first_change(key(text)) == text
    with pytest.raises(tvm_qwen.InputError, match="regular file"):
        key(tmp_path)
