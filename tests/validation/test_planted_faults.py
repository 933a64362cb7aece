"""`validate` against kernels that are wrong on purpose.

A seeded sample runs by default. TVM_QWEN_ALL_FAULTS=1 plants every fault in each kind of kernel of
each entry.
"""

import os
import random
import shutil

import numpy as np
import pytest
from faults import Fault, Saboteur
from safetensors.numpy import load_file, save_file

import tvm_qwen
from command_line import DATA, EXPORT
from slow_cases import slow_case
from tvm_qwen.api.validate import open_reference
from tvm_qwen.models.families import read_family
from tvm_qwen.models.layers import Experts
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.runner.forward import RecordingGuest
from tvm_qwen.runner.inputs import Given, checked_inputs
from tvm_qwen.system.progress import SILENT
from tvm_qwen.validation.sample_inputs import sample_filler
from tvm_qwen.validation.trial import plan_trial

MIXTURE = DATA / "checkpoints" / "qwen3-moe"
SIZES = {"max_length": 80, "chunk_rows": 32, "max_batch": 2}
EVERYTHING = bool(os.environ.get("TVM_QWEN_ALL_FAULTS"))
SAMPLE = 3


def saboteur(model, folder, **flags):
    flags = {"harts": 1} | (SIZES if model.is_dir() else {}) | flags
    return Saboteur(tvm_qwen.compile(model, folder / "right", **flags).package, folder / "wrong")


def trial_outputs(package, model):
    """All that `validate` has the package compute, by part."""
    fill = sample_filler(package, open_reference(model, package, SILENT))
    trial, parts = plan_trial(package, checked_inputs(package, Given({}), fill)), {}
    with RecordingGuest(package, timeout=60) as guest:
        for piece in trial.run(guest, SILENT):
            parts.setdefault(piece.part, []).append(piece.values.ravel())
    return {part: np.concatenate(values) for part, values in parts.items()}


def chosen(package, faults, seed):
    shuffled = random.Random(seed).sample(faults, len(faults))
    if EVERYTHING:
        entries = {call.kernel: e.name for e in package.program.entries for call in e.calls}
        kinds = {(entries[f.kernel], f.kernel.rpartition("_")[0], f.kind): f for f in shuffled}
        return list(kinds.values())
    one_of_each_kind = {fault.kind: fault for fault in shuffled}
    return list(dict.fromkeys([*one_of_each_kind.values(), *shuffled]))[:SAMPLE]


@pytest.mark.timeout(0 if EVERYTHING else 300)
@pytest.mark.parametrize("numerics", ["fixed", slow_case("fp32"), slow_case("fp32-seq"), "int8"])
@pytest.mark.parametrize("model", [MIXTURE, EXPORT], ids=["checkpoint", "onnx"])
def test_every_fault_that_changes_a_value_is_found(model, numerics, tmp_path):
    # Hundreds of runs are far quicker on the host, whose kernels are the same but for the tiles.
    target = "host" if EVERYTHING else "qemu-virt"
    planter = saboteur(model, tmp_path, numerics=numerics, target=target)
    sound = tvm_qwen.validate(planter.package(None), reference=model, per_layer=True)
    assert sound.verdict == "PASS"
    assert {check.kernel for check in sound.kernels} == {fault.kernel for fault in planter.faults}
    right = trial_outputs(planter.package(None), model)
    # The package itself lies a little way from the reference, and may be moved towards it.
    limits = {check.name: check.atol + check.max_abs_error for check in sound.as_compiled}

    found, moved = [], []
    for fault in chosen(sound.package, planter.faults, f"{model.name} {numerics}"):
        try:
            trial_outputs(planter.package(fault, traps=True), model)
        except GuestError:
            found.append(fault)
        else:
            continue
        package = planter.package(fault)
        result = tvm_qwen.validate(package, reference=model, per_layer=True)
        assert result.verdict == "FAIL", fault
        assert result.first_divergence.kernel == fault.kernel
        if result.unchecked:  # its numbers stopped the guest, which is no silence either
            with pytest.raises(GuestError):
                tvm_qwen.validate(package, reference=model)
            continue
        wrong = trial_outputs(package, model)
        if not all(np.abs(wrong[part] - right[part]).max() <= limits[part] for part in right):
            moved.append(fault)
            assert tvm_qwen.validate(package, reference=model).verdict == "FAIL", fault
    assert found
    print(f"{len(found)} faults changed a stored value, and {len(moved)} of them an output")


@pytest.mark.parametrize("tokens", [None, 1, 5, 32])
def test_a_wrong_column_in_decoding_fails_whatever_the_inputs(decoding_fault, tokens):
    inputs = tokens and {"input_ids": np.arange(tokens)[None]}
    result = tvm_qwen.validate(decoding_fault, inputs, reference=DATA / "checkpoints" / "qwen3")
    assert result.entries.keys() == {"prefill", "prefill_head", "decode", "decode_head"}
    assert result.verdict == "FAIL"
    assert result.outputs[0].failure is None  # the mean KL divergence hides it
    failed = {check.name for check in result.failed}
    assert "logits of decoding" in failed
    assert not failed & {"logits of a prefill", "logits of a batch"}


@pytest.fixture(scope="module")
def decoding_fault(tmp_path_factory):
    model = DATA / "checkpoints" / "qwen3"
    planter = saboteur(model, tmp_path_factory.mktemp("decoding"), numerics="int8")
    head = planter.package(None).program.entry("decode_head").calls[-1]
    return planter.package(Fault(head.kernel, "column"))


def test_a_mixture_in_int8_is_not_failed_for_a_tie_between_experts(cli, tmp_path):
    package = tvm_qwen.compile(MIXTURE, tmp_path / "p", numerics="int8", harts=1, **SIZES).package
    words = "validate", package.path, "--reference", MIXTURE, "--json"
    result = cli(*words).json
    assert (result["verdict"], result["not_run"]) == ("PASS", [])
    assert result["worst_kl"] > result["mean_kl"] > 0.02 > result["same_experts"][0]["mean_kl"]
    assert "logits of a batch" in [part["name"] for part in result["as_compiled"]]
    assert cli(*words, "--max-kl", 0.02).json["verdict"] == "FAIL"


def test_experts_that_no_token_chose_are_listed(tmp_path):
    model = shutil.copytree(MIXTURE, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.2.mlp.gate.weight"] *= 0  # on a tie, the first experts are chosen
    save_file(tensors, model / "model.safetensors")
    config = read_family(model / "config.json").config().find(Experts)[-1]
    result = tvm_qwen.validate(model, harts=1, max_length=1)
    idle = range(config.per_token, config.router.shape[0])
    assert result.verdict == "PASS"
    assert len(result.entries) == 4
    assert {f"model.layers.2.mlp.experts.{n}" for n in idle} <= set(result.not_run)
    assert "model.layers.2.mlp.experts.0" not in result.not_run
