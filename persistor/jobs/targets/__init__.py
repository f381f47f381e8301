"""The part of `check` and `calibrate` that runs targets."""
