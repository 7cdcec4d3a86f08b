"""Gemma-2-27B's shape with dummy weights, on kvferry or on transformers, against what the card itself can do."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from gpu_check.shapes import GEMMA_27B, TINY
from kvferry.engine import LLM, SamplingParams
from kvferry.engine.execution.executor import LocalExecutor
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.weights import WeightMap
from kvferry.kernels import registry
from kvferry.kernels.cuda.gpus import describe_gpu
from kvferry.kernels.registry import FIRST_WITH_BFLOAT16

TARGETS = {"decode": 0.8, "prefill": 0.6, "swap": 0.8}  # shares of the card's own rates, for an H100


class Bench:
    def __init__(self, device: str) -> None:
        self.device, self.real = device, device == "cuda"
        self.prompt_tokens, self.reply_tokens, self.probe_bytes = (
            (2048, 64, 1 << 30) if self.real else (64, 32, 1 << 22)
        )
        self.dtype, shape = torch.bfloat16, GEMMA_27B if self.real else GEMMA_27B | TINY
        if self.real:
            gpu = describe_gpu(0)
            self.dtype = torch.bfloat16 if gpu.capability >= FIRST_WITH_BFLOAT16 else torch.float32
            # A layer has 0.566 billion parameters, and the embedding 1.18. Layers come in pairs.
            pairs = int((0.75 * gpu.memory / self.dtype.itemsize - 1.18e9) / 0.566e9 / 2)
            shape = shape | {"num_hidden_layers": min(46, 2 * pairs)}
        self.layers = shape["num_hidden_layers"]
        self.config = transformers.AutoConfig.for_model("gemma2", **shape) if self.layers > 0 else None

    def seconds(self, work: Callable[[], object], rounds: int = 3) -> float:
        """The median, after one round to warm up."""
        times = []
        for _ in range(1 + rounds):
            start = time.perf_counter()
            work()
            torch.get_device_module(self.device).synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def rates(self, generate: Callable[[list[int], int], object]) -> tuple[float, float]:
        """Tokens a second, of one stream's decode and of one prompt's prefill."""

        def timed(prompt: int, reply: int) -> float:
            return self.seconds(lambda: generate(torch.randint(3, 500, (prompt,)).tolist(), reply))

        decode = self.reply_tokens / (timed(16, 1 + self.reply_tokens) - timed(16, 1))
        return decode, self.prompt_tokens / timed(self.prompt_tokens, 1)

    def card(self) -> tuple[float, float, float]:
        """Bytes a second from its memory, operations a second in a matrix product, bytes a second over the bus."""
        memory = torch.ones(self.probe_bytes // 4, device=self.device)
        other, host = torch.empty_like(memory), torch.empty(len(memory), pin_memory=self.real)
        reading = 10 * memory.nbytes / self.seconds(lambda: [memory.sum() for _ in range(10)])
        copying = 20 * memory.nbytes / self.seconds(lambda: [other.copy_(memory) for _ in range(10)])
        side = 8192 if self.real else 64
        matrix = torch.randn(side, side, device=self.device, dtype=self.dtype)
        products = 10 * 2 * side**3 / self.seconds(lambda: [(matrix @ matrix.T).shape for _ in range(10)])
        there_and_back = self.seconds(lambda: memory.copy_(host.copy_(memory, non_blocking=True), non_blocking=True))
        return max(reading, copying), products, 2 * memory.nbytes / there_and_back

    def ours(self, name: str) -> None:
        bandwidth, products, bus = self.card()
        if self.real:
            torch.cuda.empty_cache()
        print(f"card     {bandwidth / 1e9:.0f} GB/s, {products / 1e12:.3g} TFLOP/s, pinned copy {bus / 1e9:.1f} GB/s")
        block_size = max([16, *(each.block_multiple for each in registry.candidates() if each.name == name)])
        with tempfile.TemporaryDirectory() as folder:
            assert self.config
            self.config.save_pretrained(folder)
            llm = LLM(
                folder,
                skip_tokenizer_init=True,
                load_format="dummy",
                device=self.device,
                dtype=self.dtype,
                attention_backend=name,
                block_size=block_size,
                max_model_len=2 * self.prompt_tokens,
                max_num_batched_tokens=self.prompt_tokens,
                max_num_seqs=8,
                kv_cache_size=None if self.real else "32MiB",
            )

        def generate(prompt: list[int], reply: int) -> object:
            params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
            return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)

        decode, prefill = self.rates(generate)
        assert isinstance(llm.engine.executor, LocalExecutor)
        runner = llm.engine.executor.runner
        spec, store = runner.resolved.spec, runner.store
        in_layers = WeightMap(spec, Shard()).parameters - spec.vocab_size * spec.hidden_size
        channels = sum(each.heads * each.head_dim for each in spec.attention)
        per_token = 2 * in_layers + 2 * channels * self.prompt_tokens  # with attention

        blocks = torch.randperm(store.num_blocks)[: self.probe_bytes // store.shape.block_bytes].tolist()
        swap, places = store.new_swap(len(blocks)), range(len(blocks))

        def out_and_in() -> None:
            swap.swap_out(blocks, places)
            swap.swap_in(places, blocks)

        swapping = 2 * len(blocks) * store.shape.block_bytes / self.seconds(out_and_in)
        options = sorted(getattr(runner.backend, "options", ()))
        print(f"kvferry  {self.layers} of 46 layers, {self.dtype}, on {runner.backend.name} {options}")
        for what, figure, share in (
            ("decode", f"{decode:.1f} tokens/s", decode * runner.resolved.weight_bytes[0] / bandwidth),
            ("prefill", f"{prefill:.0f} tokens/s", prefill * per_token / products),
            ("swap", f"{swapping / 1e9:.1f} GB/s", swapping / bus),
        ):
            print(f"         {what} {figure}: {share:.0%} of the card's rate (the target is {TARGETS[what]:.0%})")

    def theirs(self) -> None:
        # Eager, because its default attention leaves out the soft cap.
        with torch.device(self.device):
            model: Any = transformers.AutoModelForCausalLM.from_config(
                self.config, dtype=self.dtype, attn_implementation="eager"
            )

        def generate(prompt: list[int], reply: int) -> object:
            ids = torch.tensor([prompt], device=self.device)
            return model.eval().generate(ids, do_sample=False, min_new_tokens=reply, max_new_tokens=reply)

        decode, prefill = self.rates(generate)
        print(f"transformers {transformers.__version__}: decode {decode:.1f} tokens/s, prefill {prefill:.0f} tokens/s")


def main(device: str, name: str) -> None:
    bench = Bench(device)
    if bench.config is None:
        print(f"skipped  {name}, speed: this card can't hold two of Gemma-2-27B's layers")
    elif name == "transformers":
        bench.theirs()
    else:
        bench.ours(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
