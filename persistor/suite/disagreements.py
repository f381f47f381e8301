def disagreement(case): return None
