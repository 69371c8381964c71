"""Scores a submission in a sandbox, and notices attempts to cheat.

Start at `verifier.grade`. It has `execution` apply the submission (`overlay`), less its edits to the tests
(`protected_files`), and run the task's cases (`calls`) or test suite (`suites`). Cheats are caught in the
submitted text (`cheats`, `hard_coding`) and while the tests run (`guard`).
"""
