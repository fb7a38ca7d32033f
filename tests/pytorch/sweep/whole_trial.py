"""A trial with the cases that are too slow for `make test`: `patch_model` and `generate_batch`."""

import torch

from dispatcher.transformers import patch_model, unpatch_model
from tests.pytorch.serving import alone, batching, served
from tests.pytorch.sweep.trial import NotBuilt, Trial, blame


class WholeTrial(Trial):
    def cases(self):
        return self.patched, self.batched, *super().cases()

    def patched(self, inputs):
        expected = self.outputs(self.eager, inputs)
        patch_model(self.eager)
        try:
            self.hold("patched", lambda: self.outputs(self.eager, inputs), expected)
        finally:
            unpatch_model(self.eager)

    def batched(self, inputs):
        """An error will do, since transformers cannot batch many families. Other logits will not."""
        if list(inputs) != ["input_ids"] or not self.ours.can_generate():
            return
        prompts = [inputs["input_ids"].flatten()[length : 2 * length].tolist() for length in (11, 3, 7)]
        self.is_half = True  # The cache has the model's dtype.
        try:
            with blame(NotBuilt):
                tokens, rows = served(self.ours, prompts, 3, batching(8, num_blocks=64, max_batch_tokens=16))
                expected = torch.cat(
                    [alone(self.eager, *pair)[-3:] for pair in zip(prompts, tokens, strict=True)]
                )
        finally:
            self.is_half = False
        self.hold("batched", lambda: list(rows[torch.cdist(expected, rows).argmin(1)]), list(expected))
