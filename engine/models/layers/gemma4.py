"""All that follows attention in a layer of Gemma 4: an MLP, experts beside it, the layer's embedding and a factor."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvferry.engine.models.layers.experts import ExpertsSpec
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.layers.part import Part, PartContext, PartSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import LayerSources, MatrixSource, NormSource, Piece, Source, prefixed
from kvferry.kernels.operands import Activation, Batch

Step = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding:
    """One layer's columns of a second embedding table. They gate a narrow MLP, which every rank holds whole."""

    layer: int
    layers: int
    width: int
    vocab_size: int
    activation: Activation

    def weights(self, layer: LayerSources) -> dict[str, Source]:
        hidden, total = layer.hidden_size, self.layers * self.width
        own, vocabulary = range(self.layer * self.width, (self.layer + 1) * self.width), range(self.vocab_size)
        table = Piece("model.embed_tokens_per_layer.weight", (self.vocab_size, total), vocabulary, own)
        projection = Piece("model.per_layer_model_projection.weight", (total, hidden), own, range(hidden))
        return {
            "table": MatrixSource((table,), least_bits=8, role="table"),
            "projection": MatrixSource((projection,), least_bits=8),
            "projection_norm": NormSource("model.per_layer_projection_norm", self.width, bias=False),
            "up_proj": layer.whole("per_layer_input_gate", self.width, hidden, least_bits=8),
            "down_proj": layer.whole("per_layer_projection", hidden, self.width, least_bits=8),
            "post_norm": layer.norm("post_per_layer_input_norm"),
        }

    def build(self, context: PartContext) -> Step:
        backend, matrices, norms = context.backend, context.weights.matrices, context.weights.norms
        table, projection, norm = matrices["table"], matrices["projection"], norms["projection_norm"]
        # The projection is divided by sqrt(hidden) before its norm, and both terms of the sum by sqrt(2).
        norm = replace(norm, weight=(norm.weight.cpu() * 2**-0.5).to(backend.device), eps=norm.eps * projection.inputs)
        scale = float(torch.tensor(self.width**0.5, dtype=table.dtype)) * 2**-0.5

        def add_embedding(x: Tensor, batch: Batch) -> Tensor:
            projected = backend.norm(backend.project(context.embeddings(), projection, batch), norm)
            gate = backend.embed(table, batch, scale=scale, add_to=projected)
            inner = backend.multiply(backend.project(x, matrices["up_proj"], batch, activation=self.activation), gate)
            return backend.norm(backend.project(inner, matrices["down_proj"], batch), norms["post_norm"], add_to=x)

        return add_embedding


@dataclass(frozen=True, kw_only=True)
class Gemma4FeedForwardSpec(PartSpec):
    mlp: MlpSpec
    experts: ExpertsSpec | None = None
    embedding: LayerEmbedding | None = None
    norm: str | None = None

    @property
    def features(self) -> set[str]:
        return {"multiply", *(self.experts.features if self.experts else ())}

    @property
    def reads_embeddings(self) -> bool:
        return self.embedding is not None

    def weights(self, layer: LayerSources) -> dict[str, Source]:
        sources: dict[str, Source] = prefixed("mlp.", self.mlp.weights(layer)) | {
            "mlp.norm": layer.norm("pre_feedforward_layernorm"),
            "sum_norm": layer.norm("post_feedforward_layernorm"),
            "factor": layer.vector("layer_scalar", 1),
        }
        if self.experts:
            sources |= prefixed("experts.", self.experts.weights(layer)) | {
                "mlp.post_norm": layer.norm("post_feedforward_layernorm_1"),
                "experts.norm": layer.norm("pre_feedforward_layernorm_2"),
                "experts.post_norm": layer.norm("post_feedforward_layernorm_2"),
                "experts.router_norm": layer.vector("router.scale", layer.hidden_size),
            }
        return sources | (prefixed("embedding.", self.embedding.weights(layer)) if self.embedding else {})

    def build(self, context: PartContext) -> Part:
        backend, norms, factor = context.backend, context.weights.norms, float(context.weights.vectors["factor"])
        mlp = self.mlp.build(context.under("mlp."))
        experts = self.experts and _routed_by_residual(self.experts, context.under("experts."))
        add_embedding = self.embedding and self.embedding.build(context.under("embedding."))

        def summed(y: Tensor) -> Tensor:
            return backend.all_reduce(y) if context.shard.ranks > 1 else y

        def feed_forward(x: Tensor, batch: Batch, _: Tensor | None) -> Tensor:
            y = summed(mlp(backend.norm(x, norms["mlp.norm"]), batch, None))
            if experts:
                y = backend.norm(y, norms["mlp.post_norm"])
                y = backend.norm(summed(experts(x, batch)), norms["experts.post_norm"], add_to=y)
            x = backend.norm(y, norms["sum_norm"], add_to=x)
            if add_embedding:
                x = add_embedding(x, batch)
            return x if factor == 1 else backend.multiply(x, factor)

        return feed_forward

    def activation_width(self, shard: Shard) -> int:
        return sum(part.activation_width(shard) for part in (self.mlp, self.experts) if part)


def _routed_by_residual(spec: ExpertsSpec, context: PartContext) -> Step:
    """The router and the experts each norm the residual stream in their own way."""
    backend, weights, routing = context.backend, context.weights, spec.routing(context)
    router, up_proj, down_proj = weights.matrices["router"], weights.stacks["up_proj"], weights.stacks["down_proj"]
    router_norm = context.norm(weights.vectors["router_norm"] * router.inputs**-0.5)

    def experts(x: Tensor, _: Batch) -> Tensor:
        scores = backend.linear(backend.norm(x, router_norm), router)
        return backend.experts(backend.norm(x, weights.norms["norm"]), scores, up_proj, down_proj, routing)

    return experts
