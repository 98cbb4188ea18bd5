"""Time a NEP model in calorine 4.1's C++ calculator.

python run_calorine.py infer STRUCTURE.xyz MODEL.txt
"""

from argparse import Namespace

import ase.io
from harness import Result, Runner, time_inference


def time_calculator(arguments: Namespace) -> Result:
    """Time energy and forces through CPUNEP."""
    from calorine.calculators import CPUNEP

    return time_inference(
        CPUNEP(str(arguments.model)), ase.io.read(arguments.structure)
    )


if __name__ == "__main__":
    runner = Runner("calorine", __doc__)
    runner.add_command("infer", time_calculator, "structure", "model")
    runner.run_command()
