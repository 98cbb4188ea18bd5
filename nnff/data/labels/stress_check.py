"""Telling a stress in eV/Å³ from one in GPa, kbar or bar, where no unit is stated."""

from nnff.data.frames import Frame
from nnff.errors import InputError

HIGH_STRESS = 2.0  # eV/Å³, or 320 GPa; suspect if most frames exceed it
EXTREME_STRESS = 100.0  # eV/Å³; suspect in any frame
# No solid is less dense than this at HIGH_STRESS, in Å³/atom. At higher pressures P the
# volume falls about as P^(-1/3).
MAX_COMPRESSED_VOLUME = 13.0


class StressCheck:
    """Collects the stresses of one source, and refuses them if no matter has them."""

    def __init__(self) -> None:
        self._frame_count = 0
        self._high_count = 0
        self._worst_impossible = (0.0, "")  # magnitude, source location

    def add_frame(self, frame: Frame, *, is_calculator_result: bool) -> None:
        if frame.stress is None:
            return
        self._frame_count += 1
        magnitude = max(map(abs, frame.stress.tolist()))
        if magnitude <= HIGH_STRESS:
            return
        self._high_count += 1
        # Matter bears such a stress only as a pressure, and only when it is dense. An
        # ASE calculator's result is in ASE's units, so its density is not tested.
        pressure = -float(frame.stress[:3].mean())
        max_volume = MAX_COMPRESSED_VOLUME * (HIGH_STRESS / magnitude) ** (1 / 3)
        is_dense = frame.volume / len(frame.numbers) < max_volume
        if not (pressure > magnitude / 2 and (is_dense or is_calculator_result)):
            candidate = (magnitude, frame.source_location)
            self._worst_impossible = max(self._worst_impossible, candidate)

    def raise_if_implausible(self) -> None:
        magnitude, source_location = self._worst_impossible
        is_typical = 2 * self._high_count > self._frame_count
        if magnitude > EXTREME_STRESS or (magnitude and is_typical):
            raise InputError(
                f"{source_location}: a stress of {magnitude:.3g} is too large to be in "
                "eV/Å³ (1 eV/Å³ is 160 GPa). If it is in GPa, kbar or bar and positive "
                "under tension, say so: --units eV,angstrom,GPa. VASP, LAMMPS and "
                "FitSNAP write the opposite sign, which must be converted. Or name a "
                "virial with --virial-key, leave it out with --stress-key none, or "
                "confirm it with --units eV,angstrom."
            )
