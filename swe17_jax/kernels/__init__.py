"""The model's inner loops: attention and the grouped matrix product. They know nothing of its parameters.

An array's shape is in its name: B rows, T query tokens, S key tokens, N query heads, H key-value heads,
G query heads for each key-value head, C channels of a head.
"""
