"""Reads and edits the manifest, `models.yaml`. No module here loads TensorFlow.

The text is parsed into YAML nodes (`nodes`). Each item under `models:` is validated and becomes an
`Entry` (`entries`, `input_rules`). An entry expands to one `FixtureSpec` (`spec`) for each fixture
to make. `loading` does all this for a whole file, and `editing` changes the file's text.
"""
