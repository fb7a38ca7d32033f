"""Serves prompts through `generate_batch`, and holds their logits against those of each prompt alone."""

import copy
import dataclasses

import torch
import transformers


def batching(page_size, **fields):
    """A small cache. By default transformers fills the device's memory."""
    names = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    fields["page_size" if "page_size" in names else "block_size"] = page_size
    return transformers.ContinuousBatchingConfig(**fields)


def served(model, prompts, steps, config):
    """Each prompt's new tokens, and all rows of logits. A graph's replay repeats the hook's copies."""
    room = 16 * len(prompts) * (steps + 2)
    rows = torch.zeros(
        room, model.config.get_text_config().vocab_size, dtype=model.dtype, device=model.device
    )
    count = torch.zeros((), dtype=torch.long, device=model.device)

    def record(_module, _inputs, output):
        logits = output.logits[0, -room:].detach()
        rows.index_copy_(0, (count + torch.arange(len(logits), device=rows.device)) % room, logits)
        count.add_(len(logits))

    generation = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1)
    with model.register_forward_hook(record):
        results = list(model.generate_batch(prompts, generation, config, progress_bar=False).values())
    assert not (errors := [result.error for result in results if result.error]), errors[0]
    assert [result.prompt_ids for result in results] == prompts
    # transformers warms up on a cache that nothing has written.
    return [result.generated_tokens for result in results], rows[: int(count)].nan_to_num(0, 0, 0)


def alone(model, prompt, new):
    logits = model(torch.tensor([prompt + new[:-1]], device=model.device), logits_to_keep=len(new)).logits
    return logits[0]


def centred(logits):
    """A shift of all of a token's logits changes no probability, and its noise varies wildly."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def assert_serves_each_as_if_alone(model, ours, prompts, steps, config):
    """`model` is on transformers' own attention. Its error against its float32 self is the measure."""
    tokens, rows = served(ours, prompts, steps, config)
    assert [len(new) for new in tokens] == [steps] * len(prompts)
    truth, own = (
        centred(torch.cat([alone(each, *pair) for pair in zip(prompts, tokens, strict=True)]))
        for each in (copy.deepcopy(model).float(), model)
    )
    # The rows do not say whose they are. Each token must be the choice of the row that is nearest its own.
    errors, nearest = torch.cdist(truth, centred(rows)).min(1)
    chosen = rows[nearest].gather(1, torch.tensor(tokens, device=rows.device).view(-1, 1))[:, 0]
    errors, noise = errors / truth.norm(dim=1), (own - truth).norm(dim=1) / truth.norm(dim=1)
    print(
        f"relative error: mean {errors.mean():.2e}, worst {errors.max():.2e}; "
        f"transformers' own, each prompt alone: {noise.mean():.2e} and {noise.max():.2e}"
    )
    assert errors.mean() < 1.25 * noise.mean() and errors.max() < 2 * noise.max() < 0.5
    assert torch.equal(chosen, rows[nearest].amax(1))
