"""Timing: clocks, sampling, ceilings, and the run that turns a case into rows."""
