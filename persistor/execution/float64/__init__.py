"""Tells rounding from a fault, value by value, with the graph in float64.

The graph is rewritten to compute in float64, and one run gives each value as good as exactly. It
then runs again several times, and after every op each value is pushed up or down, at random, by as
much as that op may round in the dtype that it really has. The pushes travel through the rest of the
graph as true rounding errors would: they grow where terms cancel, and stay small in a small value
beside large ones. How far a value scatters over these runs is therefore the error that rounding can
explain in that very value. One that is outside its tolerance counts as rounding if both the golden
and the actual value are within three times that scatter of the exact one.
"""
