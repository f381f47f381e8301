"""Runs a *target*, which is a converted model, on a golden's inputs and compares its outputs.

`plan` resolves the target's keys and opens it. `pairing` finds the target's tensor for each golden
tensor, and `running` adapts the values in both directions. `judging` gives the results, `hints`
adds suggestions to them, and `thresholds` proposes tolerances for `calibrate`.
"""
