"""Checks of what only a real GPU or TPU can show: its kernels' numbers, repeatability and speed."""
