"""Makes goldens from the entries of a manifest, and compares them with the stored ones.

A *golden* is a fixture that an entry describes. Its *record* is its fixture.json.
"""
