"""From a scenario's fields to its job, without importing torch."""

from emulator.prediction.resolve import resolve
from emulator.scenario.parsing import make_scenario


def job_of(**fields):
    return resolve(make_scenario(fields)).job
