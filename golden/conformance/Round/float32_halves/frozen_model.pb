
.
xPlaceholder*
dtype0*
shape:

outputRoundx*
T0"µ	