"""Harnesses for tests: a few lines of Python that need only the standard library."""

import shlex

_PRELUDE = """
import json, os, socket, sys, threading, time
HOST, PORT = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://").split(":")
PROMPT = [{"role": "user", "content": os.environ["SWE17_PROMPT"]}]

def send(body, path="/v1/chat/completions", key=os.environ["OPENAI_API_KEY"], port=PORT):
    data, line = json.dumps(body).encode(), socket.socket()
    line.connect((HOST.encode(), int(port)))
    head = f"POST {path} HTTP/1.0\\r\\nx-api-key: {key}\\r\\nContent-Length: {len(data)}\\r\\n\\r\\n"
    line.sendall(head.encode() + data)
    return line

def post(*args, **options):
    with send(*args, **options) as line:
        return json.loads(line.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])

def ask(messages, **body):
    return post({"messages": messages, **body})["choices"][0]["message"]

def user(text):
    return {"role": "user", "content": text}

def fix():
    open("calc.py", "w").write("def add(a, b): return a + b")
"""


def harness(code):
    """The command that runs this code, after some helpers."""
    return f"python3 -c {shlex.quote(_PRELUDE + code)}"
