"""The implementations behind `kernels.paged_attention`.

In shapes, T is the tokens of a pass, R its runs, N the pages of a context and S the positions of a page.
"""
