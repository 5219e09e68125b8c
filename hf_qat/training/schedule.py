"""What the recipe's training loops share about the learning rate."""

from transformers import TrainingArguments


def spare_a_lone_step(args: TrainingArguments, steps: int) -> None:
    """A share of warm-up is rounded up to one step, whose rate is 0, so a run of one would learn nothing."""
    if steps == 1 and args.warmup_steps < 1:
        args.warmup_steps = 0
