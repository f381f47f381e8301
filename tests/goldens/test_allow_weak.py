import tensorflow as tf

from tests.workspace import manifest, placeholder, save_graph


def test_only_the_outputs_that_an_entry_allows_to_be_weak_lose_their_warning(persistor):
    def build():
        tf.multiply(placeholder(), 0.0, name="zero")
        tf.identity(tf.constant([1.0, 2.0]), name="fixed")

    save_graph("m.pb", build)
    keys = {"none": "false", "one": "[zero:0]", "all": "true", "typo": "[zerro]"}
    manifest(*(f"name: {name}, model: m.pb, allow_weak: {key}" for name, key in keys.items()))
    for command in ("generate", "generate", "check"):
        outcome = persistor(command)
        warned = {
            r["name"]: {text.split("'")[1] for text in r["warnings"]} for r in outcome.results
        }
        assert warned == {"none": {"zero", "fixed"}, "one": {"fixed"}, "all": set(), "typo": set()}
    assert "Did you mean 'zero'" in persistor("generate")["typo"]["message"]
