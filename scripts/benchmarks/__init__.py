"""Each module measures persistor beside its baseline, in the same run."""
