"""Runs a *target*, which is a converted model, on a golden's inputs and compares its outputs.

- Running: `plan` resolves the target's keys, and `pairing` finds the target's tensor for each
  golden tensor. `feeding` adapts the inputs, `outputs` what comes back, and `running` joins both.
- Judging: `judging` has the workers' tasks. `tally` and `accuracy` add up the results.
- Explaining a failure: `diagnosis` tries other inputs (`hints`) and corrected outputs (`faults`).
- `calibrate`: `thresholds` decides, with a comparison from `measures` and bounds from `margins`.
"""
