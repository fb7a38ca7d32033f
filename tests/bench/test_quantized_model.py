import pytest
import torch

from dispatcher.bench.calls import tensor_bytes
from dispatcher.bench.rows import quantized_model


@pytest.mark.sweep
def test_both_sides_are_one_model_and_a_step_repeats(monkeypatch):
    monkeypatch.setenv("DISPATCHER_TARGET", "emu:gfx942")
    sizes = zip(quantized_model._LLAMA, (64, 256, 256, 1, 2, 1), strict=True)
    for name, value in (("_LLAMA", dict(sizes)), ("_CACHED", 7), ("_PROMPT", 9)):
        monkeypatch.setattr(quantized_model, name, value)
    for row in quantized_model.rows():
        torch.manual_seed(0)
        inputs, outputs, held = row.inputs(), [], []
        for contender in row.contenders:
            torch.manual_seed(1)
            arguments = contender.prepare(**inputs)
            outputs.append(contender.call(**arguments).float())
            held.append(tensor_bytes(arguments))
            assert torch.equal(contender.call(**arguments), outputs[-1])
        assert (outputs[0] - outputs[1]).norm() < 0.02 * outputs[1].norm()
        assert held[1] / held[0] == pytest.approx(16 / 4.5, rel=0.02)
