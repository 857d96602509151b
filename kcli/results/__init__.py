"""Stored results: a folder of Parquet files."""

from kcli.results.store import read_results

__all__ = ["read_results"]
