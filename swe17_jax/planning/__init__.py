"""What a run would need of accelerators that this machine does not have. Start at `plan.py`."""
