"""Choose the floating-point precision of each force evaluation."""

from nnff.errors import InputError

PRECISION_VARIABLE = "nnff_precision"
PRECISIONS = ("auto", "float32", "float64")


class PrecisionPolicy:
    """For one run: float32 for time steps, float64 where differences are taken.

    Minimization, `dynamical_matrix` and `run 0` are not time steps. Monte Carlo and
    finite-difference fixes evaluate repeatedly at one step, and compare the results
    with the step's own energy, so that energy is then computed in float64 too.
    """

    def __init__(self, setting: str) -> None:
        if setting not in PRECISIONS:
            raise InputError(
                f"variable {PRECISION_VARIABLE} is {setting!r}; expected one of "
                f"{', '.join(PRECISIONS)}."
            )
        self._setting = setting
        self.last_step: int | None = None
        self._has_repeated_steps = False

    def choose_precision(self, step: int, is_dynamics: bool, needs_energy: bool) -> str:
        is_setup, is_repeated = self.last_step is None, step == self.last_step
        self.last_step = step
        self._has_repeated_steps |= is_repeated
        if self._setting != "auto":
            return self._setting
        if is_setup or is_repeated or not is_dynamics:
            return "float64"
        return "float64" if self._has_repeated_steps and needs_energy else "float32"
