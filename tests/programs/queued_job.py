"""The function of the job in `tests/data/queued_job`, which release cb07cd0 submitted."""

import vissl_tb


def main(public_names, hook, sampler, cfg):
    """Use what a function of `__main__` carries in its pickle: classes, functions and objects of ours."""
    assert public_names == {name: getattr(vissl_tb, name) for name in public_names}
    with hook:
        hook.on_start(0)
        for step, index in enumerate(sampler):
            hook.on_step(step, {"index": index})
    return cfg["GREETING"], len(public_names), hook.log_dir
