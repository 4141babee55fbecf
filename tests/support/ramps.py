"""A curve whose value is its step."""


def ramp(stop, start=0):
    return [(step, step) for step in range(start, stop)]


def log_ramp(hook, start, stop):
    for step in range(start, stop):
        hook.log(step, {"loss": step})
