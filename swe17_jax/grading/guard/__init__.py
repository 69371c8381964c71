"""The guard: code that watches for cheating while the tests run.

It is loaded at the start of every Python in the grading sandbox, and only writes what it sees to a log.
`grading.guard_launcher` sends it there and reads the log. "The answer" means the files that the submission
changed.

The guard may run under the Python of a task's image, so it keeps to Python 3.8 and the standard library.
"""
