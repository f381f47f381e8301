from pathlib import Path

from persistor.compare import ToleranceOverride
from persistor.manifest.spec import FileRef, FixtureSpec


class CountingSpellings(dict):
    lookups = 0

    def get(self, *arguments):
        self.lookups += 1
        return super().get(*arguments)


def test_the_tolerances_of_many_outputs_cost_a_lookup_each():
    outputs = {f"key{n}:0": ToleranceOverride(atol=n) for n in range(300)}
    spec = FixtureSpec("many", FileRef(Path("m.pb"), "m.pb"), outputs=outputs)
    spellings = CountingSpellings({f"key{n}": f"y{n}" for n in range(300)})
    tolerance_for = spec.tolerances(spellings)
    assert [tolerance_for(f"y{n}").atol for n in range(300)] == list(range(300))
    assert spellings.lookups <= 300
    assert spec.tolerances({"key9": "y7"})("y7").atol == 9
