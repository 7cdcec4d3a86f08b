"""The description of a model that the one decoder runs. A family turns its config into this."""

from dataclasses import dataclass

from kvferry.engine.models.rotary import Rotary
from kvferry.kernels.operands import Activation


@dataclass(frozen=True)
class Names:
    """Where the checkpoint keeps each module. The defaults are Llama's. None means that the model has none."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None
    project_in: str | None = None
    project_out: str | None = None
    final_norm: str | None = "model.norm"
    head: str | None = "lm_head"
    # The rest are within a layer.
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"  # one name for all three means one tensor, [q|k|v]
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str | None = None
    key_norm: str | None = None
    output: str = "self_attn.o_proj"
    output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    down_norm: str | None = None
    transposed: bool = False  # the layers' matrices are [inputs, outputs]

    @property
    def prefix(self) -> str:
        """What the names of the model without its head start with."""
        return self.layer.partition(".")[0] + "."


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    windows: tuple[int | None, ...]  # of each layer
    rotaries: tuple[Rotary | None, ...]  # of each layer
    activation: Activation
    norm_eps: float
    tied_head: bool  # by the config. A checkpoint that stores a different head overrules it
    names: Names = Names()
    attention_scale: float | None = None  # by default 1 / sqrt(head_dim)
    attention_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    embedding_size: int | None = None  # where it differs from hidden_size
    position_offset: int = 0
    layer_norm: bool = False  # centered and biased, in place of RMS norm
    norm_offset: float = 0.0  # added to each norm's weights
    norm_first: bool = True  # or else after each residual sum
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    overflows_float16: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def generates(self) -> bool:
        """An embedding model may have no head."""
        return self.tied_head or self.names.head is not None
