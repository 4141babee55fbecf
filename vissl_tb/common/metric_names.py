"""Guesses a metric's role from its tag, so that the hook's alerts and a job's state agree."""

LEARNING_RATE_TAG = "Training/Learning_rate"
DIVERGED_AFTER_POINTS = 3  # that are not finite, in a row, of a tag that is no loss


def is_loss(tag: str) -> bool:
    return "loss" in tag.lower()


def overflows_routinely(tag: str) -> bool:
    """Return whether the tag is infinite now and then in a healthy job, as gradients are under fp16."""
    return not is_loss(tag) and ("grad" in tag.lower() or "norm" in tag.lower())


_BUILT_IN_PREFIXES = (
    "activations/",
    "Gradient_norms/",
    "Gradients/",
    "Job/",
    "Memory/",
    "Parameter_norms/",
    "Parameters/",
    "Speed/",
    "System/",
    "Training/Gradient_norm",
    "Training/Learning_rate",
    "Training/Parameter_norm",
    "Training/Samples_seen",
    "Training/Tokens_seen",
)


def is_built_in(tag: str) -> bool:
    """Return whether the hook writes this tag by itself. People look for their own tags first."""
    return tag.startswith(_BUILT_IN_PREFIXES)
