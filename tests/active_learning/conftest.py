import pytest

from nnff.active_learning import exploration, job, on_the_fly, refitting


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """Shorten dynamics and training, and skip the plots and the safety checks."""
    monkeypatch.setattr(exploration, "CANDIDATES_PER_WALKER", 2)
    monkeypatch.setattr(exploration, "HEATING_LENGTH", 1)
    monkeypatch.setattr(exploration, "COOLING_LENGTH", 0)
    monkeypatch.setattr(exploration, "STEPS_PER_CANDIDATE", 5)
    monkeypatch.setattr(exploration, "MAX_PASS_COUNT", 1)
    for module in job, on_the_fly:
        schedule = module.REFIT_SCHEDULE._replace(epoch_bounds=(4, 4))
        monkeypatch.setattr(module, "REFIT_SCHEDULE", schedule)
    monkeypatch.setattr(refitting, "SMALL_FINAL_EPOCH_COUNT", 4)
    monkeypatch.setattr(job, "find_safety_failures", lambda *_: [])
    monkeypatch.setattr(job, "draw_history", lambda *_: None)
