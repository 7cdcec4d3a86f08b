"""Tiny models that draft, and a multi-token-prediction layer that is put together from transformers' modules."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.models import random_model, seeded

_folder = tempfile.TemporaryDirectory(prefix="kvferry-drafts-")


@functools.cache
def perturbed(name):
    """The folder of a model that often agrees with `tiny(name)`."""
    model, generator = random_model(name), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.004 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder := Path(_folder.name, f"{name}-perturbed"))
    return folder


class Mtp(torch.nn.Module):
    """Its parameters have the names that a checkpoint gives them after `mtp.`."""

    def __init__(self, model):
        super().__init__()
        config, inner = copy.deepcopy(model.config), model.model
        config.layer_types, config.mlp_only_layers = ["full_attention"], []
        self.layers = torch.nn.ModuleList([type(inner.layers[0])(config, 0)])
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            self.add_module(name, type(inner.norm)(config.hidden_size, config.rms_norm_eps))

    def forward(self, model, hidden, following):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([following])))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], -1))
        positions = torch.arange(len(following))[None]
        rotary = model.model.rotary_emb(
            x, positions.expand(3, 1, -1) if "3_5" in model.config.model_type else positions
        )
        mask = torch.full((len(following),) * 2, -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, rotary, mask))

    @torch.inference_mode()
    def greedy_drafts(self, model, tokens, count):
        """Each with its probability. A later draft is made from the layer's own last result."""
        hidden, following, drafts = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:], []
        for _ in range(count):
            last = self(model, hidden, following)[:, -1:]
            chance, token = model.lm_head(last)[0, 0].softmax(-1).max(-1)
            hidden, following = torch.cat([hidden, last], 1), [*following, int(token)]
            drafts.append((int(token), float(chance)))
        return drafts


@functools.cache
def with_mtp(name, recurrent=True):
    """The folder of `tiny(name)` with the layer in a shard of its own, then the model and the layer."""
    model = random_model(name) if recurrent else random_model(name, layer_types=["full_attention"] * 3)
    folder = Path(tempfile.mkdtemp(dir=_folder.name))
    layer = seeded(Mtp(model).eval(), seed=1)
    model.save_pretrained(folder)
    shards = {"text.safetensors": load_file((folder / "model.safetensors").rename(folder / "text.safetensors"))}
    shards["mtp.safetensors"] = {f"mtp.{key}": each for key, each in layer.state_dict().items()}
    save_file(shards["mtp.safetensors"], folder / "mtp.safetensors")
    index = {"weight_map": {key: file for file, tensors in shards.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder, model, layer
