"""If, Loop, Scan and sequences, turned at load into forms that the other stages need know little about.

An If's branches join the graph around it, and only run when their condition holds (`predicates.py`). Scan and
SequenceMap become Loop, whose body is a graph of its own, with explicit inputs for all that it reads.
"""
