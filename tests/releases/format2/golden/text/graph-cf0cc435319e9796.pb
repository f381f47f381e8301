
"
scoresPlaceholder*
dtype0
!
wordsPlaceholder*
dtype0

negatedNegscores*
T0
-
shortCastscores*

DstT0*

SrcT0