"""Runs inside the grader's sandbox, at the start of every Python there, and watches the answer.

It writes what it finds to a log, and judges nothing: `tasks.guarding` ships it and reads that log.
It may run under an image's Python, so it keeps to Python 3.8 and the standard library.
"""
