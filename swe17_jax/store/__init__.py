"""The object store: its back ends, its keys, and the formats of what the two roles exchange."""
