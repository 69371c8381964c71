"""OpenAI's and Anthropic's chat APIs over a sampler, for `swe17 serve` and for outside harnesses.

A request is read into a `Query`, which a `Responder` turns into a `Reply`. Start at `app.py`.
"""
