"""Makes the tests' new interpreters start and end faster. `conftest.py` puts this folder on their path.

Two fifths of the time that `import torch` and the exit take go into the garbage collector.
"""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
