"""`toolkit diagnose`."""

from toolkit.diagnosis.report import Diagnosis, diagnose, main_finding

__all__ = ["Diagnosis", "diagnose", "main_finding"]
