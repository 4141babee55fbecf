"""webhook.py FOLDER: serves a receiver, and keeps its URL and its messages in files there."""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.receiver import receiver

with receiver() as hook:
    Path(sys.argv[1], "url").write_text(hook.url)
    while True:
        Path(sys.argv[1], "draft").write_text(json.dumps(hook.messages))
        Path(sys.argv[1], "draft").replace(Path(sys.argv[1], "messages"))
        time.sleep(0.2)
