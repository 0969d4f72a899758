"""Name the cause of a slow or growing pipeline from its measurements alone."""

from repro.records import Environment, Finding, Trial


def diagnose(trial: Trial, environment: Environment) -> list[Finding]:
    return []
