"""`persistor calibrate`: measures each output's noise."""
