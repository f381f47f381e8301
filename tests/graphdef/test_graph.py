import pickle

import pytest

from persistor.errors import ModelError
from persistor.graphdef.graph import Graph, NodeIndex, post_order, pre_order, reachable
from persistor.graphdef.tensorflow import GraphDef, NodeDef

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


def graph_of(**inputs):
    """A graph whose nodes are in the given order. A name that starts with `p` is a Placeholder."""
    return Graph(
        GraphDef(
            node=[
                NodeDef(name=name, op="Placeholder" if name[0] == "p" else "AddN", input=edges)
                for name, edges in inputs.items()
            ]
        )
    )


def names(nodes):
    return [node.name for node in nodes]


def diamond():
    return graph_of(y=["b", "a:1"], a=["p"], b=["p", "p"], p=[], spare=["^a"])


def test_producers_and_consumers_are_found_by_any_form_of_edge():
    graph = diamond()
    assert {graph.producer(edge).name for edge in ("a", "a:1", "^a")} == {"a"}
    assert names(graph.consumers("a")) == ["y", "spare"]
    assert names(graph.data_consumers("a")) == ["y"]
    assert names(graph.consumers("p")) == ["a", "b"]
    assert names(graph.consumers("y")) == []


def test_needed_nodes_come_after_their_inputs_and_stop_at_fed_tensors():
    graph = diamond()
    assert names(graph.needed(["y"])) == ["p", "b", "a", "y"]
    assert names(graph.needed(["y"], ["a:1", "p:0"])) == ["b", "y"]
    assert names(graph.needed(["y"], ["a:0"])) == ["p", "b", "a", "y"]


def test_changing_an_answer_does_not_change_the_next():
    graph = diamond()
    graph.needed(["y"]).clear()
    assert len(graph.needed(["y"])) == 4


def test_topological_order_keeps_the_order_of_the_file_where_it_can():
    assert names(diamond().ordered()) == ["p", "a", "b", "y", "spare"]
    assert names(diamond().ordered(["y"], ["b"])) == ["p", "a", "y"]


def test_the_back_edge_of_a_loop_does_not_block_the_order():
    proto = graph_of(again=["body"], body=["merge"], merge=["p", "again"], p=[]).copy()
    proto.node[0].op = "NextIteration"
    assert names(Graph(proto).ordered()) == ["p", "merge", "body", "again"]


def test_walks_follow_only_the_chosen_edges():
    graph = diamond()
    assert graph.upstream(["y:0"]) == ["y", "b", "a", "p"]
    assert graph.upstream(["y"], lambda node: node.input[1:]) == ["y", "a"]
    assert graph.downstream(["p"]).keys() == {"a", "b", "y", "spare"}
    assert graph.downstream(["p"], lambda _, node: node.name != "a").keys() == {"b", "y"}


def test_a_missing_node_is_named():
    with pytest.raises(ModelError, match="a node 'gone'"):
        graph_of(y=["gone:1"]).needed(["y"])


def test_a_graph_shares_its_proto_and_survives_pickling():
    proto = diamond().copy()
    graph = Graph(proto)
    assert graph.proto is proto
    assert names(graph.prune(["b"])) == ["b", "p"]
    assert pickle.loads(pickle.dumps(graph)).proto == proto


def test_a_question_about_each_node_of_a_chain_reads_the_chain_only_once_per_index():
    class CountedNodes(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    nodes = CountedNodes(NodeDef(name=f"n{i}", input=[f"n{i - 1}"][:i]) for i in range(20_000))
    index = NodeIndex(nodes)
    for i in range(1, 20_000):
        assert index.consumers(f"n{i - 1}") == [index.producer(f"n{i}")]
        assert index.needed([f"n{i}"], [f"n{i - 1}"]) == [nodes[i]]
    assert nodes.passes == 2
