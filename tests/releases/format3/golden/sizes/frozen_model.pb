

xPlaceholder*
dtype0
2
hPlaceholder*
dtype0*
shape
:

h_nextAddV2xh*
T0

negatedNegx*
T0

signSignnegated*
T0"è