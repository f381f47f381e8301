from persistor.graphdef.graph import post_order, pre_order, reachable

DIAMOND_WITH_A_LOOP = {"a": "bc", "b": "d", "c": "d", "d": "a", "e": "a"}


def test_only_what_the_starts_lead_to_is_reached():
    assert reachable("c", DIAMOND_WITH_A_LOOP.get) == set("abcd")


def test_neighbours_are_visited_once_in_their_given_order():
    assert "".join(pre_order("ae", DIAMOND_WITH_A_LOOP.get)) == "abdce"
    assert "".join(post_order("ae", DIAMOND_WITH_A_LOOP.get)) == "dbcae"


def test_a_chain_deeper_than_the_stack_is_walked():
    def below(number):
        return [number - 1] if number else []

    assert list(post_order([20_000], below)) == list(range(20_001))
    assert list(pre_order([20_000], below)) == list(range(20_000, -1, -1))
