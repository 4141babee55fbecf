"""The calls that a training program makes to log: the hook, the writers, and the attempt behind them."""
