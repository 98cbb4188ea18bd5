"""Model families, and the potentials that evaluate them.

`family`, `architecture` and `potential` are the interfaces; `families` lists their
implementations, `mtp` and `dp`, which share the pipeline in `moments`.
"""
