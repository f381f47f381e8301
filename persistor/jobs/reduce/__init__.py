"""`persistor reduce`: cuts a failing fixture down to the op at fault."""
