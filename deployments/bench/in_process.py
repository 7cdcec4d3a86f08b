"""The benchmark's view of an `LLM` in this process."""

from typing import Any

from kvferry.deployments.bench.workloads import Completion, each_output
from kvferry.engine import LLM, LoRARequest, SamplingParams


class InProcessTarget:
    """Loads the model, then generates with no server between."""

    def __init__(self, model: str, engine_settings: dict[str, Any]) -> None:
        self.model = model
        self.llm = LLM(model=model, **engine_settings)
        self.vocab_size: int = self.llm.vocab_size

    def generate(
        self,
        prompts: list[list[int]],
        output_tokens: int | list[int],
        adapters: list[LoRARequest] | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        params = SamplingParams.model_validate({"temperature": 0, "ignore_eos": True} | sampling)
        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [params.model_copy(update={"max_tokens": each}) for each in each_output(output_tokens, len(prompts))],
            use_tqdm=False,
            lora_request=adapters,
        )
        completions = []
        for output in outputs:
            times = output.metrics
            assert times.first_token_time is not None and times.finished_time is not None  # `generate` waits for both
            completions.append(
                Completion(
                    output_tokens=len(output.outputs[0].token_ids),
                    first_token_s=times.first_token_time - times.arrival_time,
                    finished_s=times.finished_time - times.arrival_time,
                )
            )
        return completions
