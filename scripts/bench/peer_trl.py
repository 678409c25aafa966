"""TRL's side of a job. Its steps are the tokens of replies."""

import asyncio

import bench_language as task
import datasets
import peft
import torch
import transformers
import trl
from job import Job, Recorder


class Record(transformers.TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.job, self.recorder, self.tokens = job, Recorder(job), 0

    async def reward(self, completions, completion_ids, answer, **_) -> list[float]:
        """All of a batch's tool calls wait at once."""
        self.tokens += sum(map(len, completion_ids))
        pairs = zip(answer, completions, strict=True)
        rewards = await asyncio.gather(
            *(task.reward({"answer": a}, x[0]["content"], self.job.tool) for a, x in pairs)
        )
        self.recorder.returns.extend(rewards)
        return rewards

    def on_step_end(self, *_, **__) -> None:
        self.recorder.trained(self.tokens)


if __name__ == "__main__":
    record = Record(job := Job.given())
    torch.set_num_threads(job.threads)
    config = trl.GRPOConfig(
        job.folder,
        seed=job.seed,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=job.minibatch,
        gradient_accumulation_steps=job.batch // job.minibatch,
        num_generations=task.GROUP,
        max_completion_length=task.REPLY_TOKENS,
        epsilon_high=0.28,
        model_init_kwargs={"dtype": "float32"},
        # Its defaults for these two suit a GPU, and are slower here.
        bf16=False,
        gradient_checkpointing=False,
        use_transformers_continuous_batching=job.continuous,
        transformers_continuous_batching_config={"page_size": 4, "num_blocks": 2048},
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    trl.GRPOTrainer(
        job.model,
        record.reward,
        config,
        datasets.Dataset.from_list(task.questions()),
        callbacks=[record],
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM", r=task.RANK, lora_alpha=task.ALPHA, target_modules="all-linear"
        ),
    ).train()
