
.
xPlaceholder*
dtype0*
shape:
.
yPlaceholder*
dtype0*
shape:
!
outputFloorDivxy*
T0"µ	