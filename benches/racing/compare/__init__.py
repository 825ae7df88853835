"""Compares two FerryMQ builds, in alternating runs, on every row that needs no other broker."""

from .runner import ROW_NAMES, SCALE, TIMING, Comparison

__all__ = ["ROW_NAMES", "SCALE", "TIMING", "Comparison"]
