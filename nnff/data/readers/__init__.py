"""One module per file format, each with a `READER`. `detection.READERS` lists them.

ASE and dpdata read the outputs of the DFT codes here too, but neither reports SCF
convergence by frame, and both misread some valid files without an error. Formats that
ASE reads correctly go through `ase_formats`.
"""
