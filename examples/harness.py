"""A harness for the tasks of the tiny and default presets. docs/guides/harness.md says how to run it."""

import os
import re
from pathlib import Path

from openai import OpenAI

client, file = OpenAI(), Path("main.py")  # the client finds its endpoint in the environment
task = os.environ["SWE17_PROMPT"]
request = f"```python\n{file.read_text()}```\nThis is wrong. {task} Write the correct function."
messages = [{"role": "user", "content": request}]

for _ in range(2):
    reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
    if code := re.search(r"```python\n(.*?)```", reply.content, re.DOTALL):
        file.write_text(code[1])
        break
    messages += [reply, {"role": "user", "content": "Reply with a code block."}]
