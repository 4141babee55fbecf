"""`vissl-tb watch`, which looks at jobs from outside and tells people what needs them. It only reads logs.

One look goes through `watcher.py` (which logs have changed), `events.py` (what is news) and `delivery.py`.
"""
