
#
picturePlaceholder*
dtype0
#
numbersPlaceholder*
dtype0
 
wavePlaceholder*
dtype0
!
wordsPlaceholder*
dtype0
2
copies	IdentityNnumbersnumbers*
T
2
&
head/negatedNegcopies:1*
T0