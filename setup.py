"""Lets `pip install .` and older build tools find the metadata in pyproject.toml."""

from setuptools import setup

setup()
